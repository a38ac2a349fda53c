"""The backbones. To add one, write its class in a file here and list it below."""

from roicli.model.backbones.base import Backbone
from roicli.model.backbones.dinov2 import Dinov2
from roicli.model.backbones.vgg16 import VGG16
from roicli.model.spec import Spec

BACKBONES: dict[str, type[Backbone]] = {"vgg16": VGG16, "dinov2": Dinov2}


def backbone_of(spec: Spec) -> type[Backbone]:
    return BACKBONES[spec.backbone]
