"""Format 2's `code.zip` names hvdtrain's classes and functions by the modules that held them then."""

_HOMES = {
    "hvdtrain.data.sharded": "hvdtrain",
    "hvdtrain.data.source": "hvdtrain.formats.source",
    "hvdtrain.engine.hook": "hvdtrain",
    "hvdtrain.engine.run": "hvdtrain",
    "hvdtrain.engine.task": "hvdtrain",
    "hvdtrain.fit_api": "hvdtrain",
    "hvdtrain.inference": "hvdtrain",
    "hvdtrain.sweep.sweep": "hvdtrain",
    "hvdtrain.tasks.cosmoflow": "hvdtrain.tasks.built_in.cosmoflow",
    "hvdtrain.tasks.gpt": "hvdtrain.tasks.built_in.gpt",
    "hvdtrain.tasks.pinn": "hvdtrain.tasks.built_in.pinn",
    "hvdtrain.tasks.supervised": "hvdtrain",
    "hvdtrain.trainer": "hvdtrain",
}


def present_module(stored: str) -> str:
    return _HOMES.get(stored, stored)
