from hypothesis import HealthCheck, settings

# Every example writes over the same file, so they can share a folder.
SEEDED = settings(
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
