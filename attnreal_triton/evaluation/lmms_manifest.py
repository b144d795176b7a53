"""lmms-eval's entry point. It is loaded for every run, so it imports no model code."""

from lmms_eval.models.registry_v2 import ModelManifest

MANIFEST = ModelManifest("attnreal", "attnreal_triton.evaluation.lmms.AttnRealModel")
