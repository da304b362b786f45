"use strict";
// Draws a transcript when it is opened. The user's text only ever goes into `textContent`.
const byId = (id) => document.getElementById(id);
const { threshold, reach, transcripts } = JSON.parse(byId("token-data").textContent);
const list = byId("transcripts");
const entries = [...list.children];

function element(tag, text, parent) {
  const made = document.createElement(tag);
  made.textContent = text;
  return parent.appendChild(made);
}

// Orange and sky blue stay apart under each common kind of colour blindness.
function colour(strength) {
  const hue = strength > 0 ? "230 159 0" : "86 180 233";
  return `rgb(${hue} / ${0.85 * Math.min(1, Math.abs(strength))})`;
}

function draw(entry) {
  const runs = transcripts[entries.indexOf(entry)];
  const byAttention = byId("colour-by").value === "attention";
  const heaviest = runs.flatMap((run) => run.attention ?? []).reduce((a, b) => Math.max(a, b), 0);
  entry.replaceChildren(entry.firstElementChild);
  for (const run of runs) {
    const row = element("div", "", entry);
    row.classList.add("run");
    row.classList.toggle("template", run.part === "template");
    row.classList.toggle("unread", run.scores[0] === null);
    element("div", run.part.replace("_", " ") + (run.turn === null ? "" : ` · ${run.turn}`), row);
    const words = element("div", "", row);
    run.texts.forEach((text, i) => {
      const score = run.scores[i];
      if (score === null) return words.append(text);
      const token = element("span", text, words);
      const weight = run.attention?.[i];
      token.dataset.value = `score ${score.toFixed(2)}`;
      if (weight !== undefined) token.dataset.value += `, attention ${weight.toPrecision(2)}`;
      token.style.background = colour(byAttention ? weight / heaviest : (score - threshold) / reach);
      token.classList.toggle("above", score > threshold);
    });
  }
}

function filter() {
  const [label, flagged] = [byId("by-label").value, byId("by-flag").value];
  for (const entry of entries) {
    const { dataset } = entry;
    entry.hidden = Boolean((label && dataset.label !== label) || (flagged && dataset.flagged !== flagged));
  }
  byId("count").value = `${entries.filter((entry) => !entry.hidden).length} of ${entries.length} shown`;
}

function showValue({ target, clientX, clientY }) {
  const tip = byId("tip");
  tip.hidden = !target.dataset.value;
  tip.textContent = target.dataset.value ?? "";
  tip.style.left = `${Math.min(clientX + 12, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${clientY - 34}px`;
}

list.addEventListener("toggle", ({ target }) => target.open && draw(target), true);
list.addEventListener("pointerover", showValue);
list.addEventListener("pointerleave", () => (byId("tip").hidden = true));
byId("by-label").addEventListener("change", filter);
byId("by-flag").addEventListener("change", filter);
byId("colour-by").addEventListener("change", () => entries.filter((entry) => entry.open).forEach(draw));
byId("with-template").addEventListener("change", ({ target }) => list.classList.toggle("with-template", target.checked));
filter();
entries[0].open = true;
