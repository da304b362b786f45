"""Lets the NDIF server run with no GPU and no Hub. Only the server imports this."""

import ray
import torch
from ndif.services.ray.deployments.controller.controller import _ControllerActor
from ndif.services.ray.sandbox import host
from ndif.services.ray.sandbox.model import SandboxModelDeployment
from nnsight.modeling.huggingface import HuggingFaceModel

# With no count from the Hub, the controller sizes a model from its config.
HuggingFaceModel._hub_parameter_count = staticmethod(lambda *_args, **_kwargs: None)


# Ray copies an actor's own class, but imports its bases: so these two bring this module along.
class _Controller(_ControllerActor):
    pass


class _Model(SandboxModelDeployment):
    CACHEABLE = False

    def load_from_disk(self):
        host.RUNNER_ENV += ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY")
        torch.cuda.synchronize = lambda *_args, **_kwargs: None
        self.gpu_mem_bytes_by_id = {}
        options = {"dispatch": True, "device": "cpu", "dtype": self.dtype_name, **self.kwargs}
        loaded = HuggingFaceModel.from_model_key(self.model_key, **options)
        loaded._module.requires_grad_(False)
        return loaded


@ray.remote(num_cpus=1, max_restarts=-1, resources={"head": 1})
class Controller(_Controller):
    pass


@ray.remote(num_cpus=1, max_restarts=-1)
class Model(_Model):
    pass
