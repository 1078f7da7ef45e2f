"""The flags that choose a language model to ask: `label`'s labeller, or `evaluate`'s judge."""

import json
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any
from urllib.parse import urlsplit

from nla_megatron.cli.checks import check_at_least, flag_of
from nla_megatron.errors import InputError
from nla_megatron.flags import layout_from
from nla_megatron.generation.requests import Decoding
from nla_megatron.labelling.endpoint_client import Endpoint
from nla_megatron.labelling.endpoint_labeller import EndpointLabeller
from nla_megatron.labelling.labeller import Labeller
from nla_megatron.labelling.local_labeller import LocalLabeller
from nla_megatron.weights.model_source import open_model, open_subject

KEY_VARIABLE, CONCURRENCY, MAX_RETRIES = "OPENAI_API_KEY", 32, 8
ENDPOINT_SETTINGS = ("api_key_variable", "concurrency", "max_retries", "extra_body")


def add_endpoint_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("an OpenAI-compatible endpoint").add_argument
    add("--api-base", metavar="URL", help="without this, no text leaves the machine")
    add("--api-key-variable", metavar="NAME", help=f"holds the key ({KEY_VARIABLE})")
    add("--concurrency", type=int, metavar="N", help=f"calls in flight ({CONCURRENCY})")
    add("--max-retries", type=int, metavar="N", help=f"of one call ({MAX_RETRIES})")
    add("--extra-body", type=_object, metavar="JSON", help="more fields for each request")


def labeller_from(
    args: Namespace,
    name: str,
    decoding: Decoding,
    *,
    tags: bool = False,
    answer_start: str = "",
    beside_a_pair: bool = False,
) -> Labeller:
    """`name` is the argument that holds the model."""
    model = getattr(args, name)
    if args.api_base is not None:
        if args.nla_adapter_base and not beside_a_pair:
            raise InputError(f"--nla-adapter-base is for a local {name}. Drop it, or --api-base.")
        if answer_start:
            raise InputError("an endpoint's answer cannot be begun for it. Drop --answer-start.")
        return EndpointLabeller(model, _endpoint(args, flag_of(name)), decoding, args.extra_body)
    for setting in ENDPOINT_SETTINGS:
        if getattr(args, setting) is not None:
            flag = flag_of(setting)
            raise InputError(f"{flag} is for an endpoint. Drop it, or add --api-base URL.")
    try:
        source = (open_subject if beside_a_pair else open_model)(model, args.nla_adapter_base)
    except InputError as error:
        raise InputError(f"{error} For a hosted model, add its --api-base URL.") from None
    return LocalLabeller(source, layout_from(args), decoding, tags=tags, answer_start=answer_start)


def _endpoint(args: Namespace, model_flag: str) -> Endpoint:
    check_at_least(args, concurrency=1, max_retries=0)
    _check_address(args.api_base)
    variable = args.api_key_variable or KEY_VARIABLE
    key = os.environ.get(variable, "").strip()
    if args.api_key_variable and not key:  # the name is not shown, in case it is the key itself
        raise InputError("--api-key-variable must name a variable that is set in the environment.")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} has a line break, or another character that no key has.")
    return Endpoint(
        url=args.api_base,
        key=key,
        key_variable=variable,
        concurrency=args.concurrency or CONCURRENCY,
        max_retries=MAX_RETRIES if args.max_retries is None else args.max_retries,
        model_flag=model_flag,
    )


def _check_address(address: str) -> None:
    """No message shows it, since it may hold a secret."""
    try:
        url = urlsplit(address)
        is_sound = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_sound = False
    if not (is_sound and address.isprintable()):
        raise InputError("--api-base must be a whole address, such as http://127.0.0.1:5000/v1.")
    if url.username or url.password or url.query:
        raise InputError(f"--api-base takes no password or query. Put the key in {KEY_VARIABLE}.")


def _object(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise ArgumentTypeError('must be a JSON object, as {"reasoning_effort": "low"}')
    return fields
