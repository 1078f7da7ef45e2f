"""One file for each Hugging Face family. The file's name is the family's `model_type`."""

import pkgutil
from importlib import import_module

from nla_megatron.models.family import Family

FAMILIES: dict[str, Family] = {
    file.name: import_module(f"{__name__}.{file.name}").FAMILY
    for file in pkgutil.iter_modules(__path__)
}
