"""The papers' own nets. Importing them registers them with timm."""

from fastbin.models.nets import cifar_resnet, reactnet, vgg_small

__all__ = ["cifar_resnet", "reactnet", "vgg_small"]
