"""Reads the models, modes and options that an agent offers, and which of them it is using."""

import attrs

from kandev_trio.acp.untrusted import at, objects_at, text_at, texts_of
from kandev_trio.protocol.link import Configured
from kandev_trio.protocol.values import Json


@attrs.frozen
class Setting:
    """A choice that the agent offers, and the request that makes it."""

    values: tuple[str, ...]
    method: str
    value_key: str
    params: dict[str, Json]


def option(option_id: str, values: tuple[str, ...] = ()) -> Setting:
    """One of ACP's config options."""
    return Setting(_distinct(values), "session/set_config_option", "value", {"configId": option_id})


def options(offer: Json) -> dict[str, Setting]:
    """The config options by id, in an answer or update that lists them."""
    found = {}
    for each in objects_at(offer, "configOptions"):
        choices = objects_at(each, "options")
        choices += [choice for group in choices for choice in objects_at(group, "options")]
        values = texts_of(choices, "value") + texts_of([each], "currentValue")
        if option_id := text_at(each, "id"):
            found[option_id] = option(option_id, values)
    return found


def option_id_of(offer: Json, category: str) -> str:
    """The id of the config option for the `model` or the `mode`. By default it is that word."""
    for each in objects_at(offer, "configOptions"):
        if category in (each.get("category"), each.get("id")):
            return text_at(each, "id") or category
    return category


def other_options(offer: Json) -> dict[str, Setting]:
    """The config options that are neither the model nor the mode."""
    apart = (option_id_of(offer, "model"), option_id_of(offer, "mode"))
    return {name: setting for name, setting in options(offer).items() if name not in apart}


def models(offer: Json) -> Setting:
    """Gemini has only `session/set_model`, which config options replaced before it was stable."""
    values = texts_of(objects_at(offer, "models", "availableModels"), "modelId")
    values += texts_of([at(offer, "models")], "currentModelId")
    older = Setting(_distinct(values), "session/set_model", "modelId", {})
    usual = options(offer).get(option_id_of(offer, "model"))
    return usual or (older if values else option("model"))


def modes(offer: Json) -> Setting:
    """The agent's list of modes, or else its config option for them."""
    values = texts_of(objects_at(offer, "modes", "availableModes"), "id")
    listed = Setting(values, "session/set_mode", "modeId", {})
    return listed if values else options(offer).get(option_id_of(offer, "mode"), listed)


def in_use(offer: Json) -> Configured:
    """The current value of each config option."""
    current = {
        option_id: text
        for each in objects_at(offer, "configOptions")
        if (option_id := text_at(each, "id")) and (text := text_at(each, "currentValue"))
    }
    return Configured(
        model=current.get(option_id_of(offer, "model")),
        mode=current.get(option_id_of(offer, "mode")),
        agent_options=current,
    )


def _distinct(values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(values))
