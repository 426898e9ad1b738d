"""The requests that are understood. Any other parameter is refused, unless it has the value that does nothing."""

import secrets
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import Field

from fnqlora.core import keys
from fnqlora.core.generation import Sampling
from fnqlora.serve.refusal import Refusal

Count = Annotated[int, Field(ge=1, le=2**31)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(min_length=1, max_length=200)]
MOST_PROMPTS = 64
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p"), 0),
    **dict.fromkeys(("n", "best_of"), 1),
    **dict.fromkeys(("echo", "store"), False),
    **{"logit_bias": {}, "suffix": "", "modalities": ["text"], "service_tier": "auto"},
}
_OF_THE_CALLER = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # They ask nothing of a reply.


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(_Strict):
    name: str = ""
    description: str | None = None
    strict: bool | None = None  # It always is.
    body: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @pydantic.model_validator(mode="after")
    def _agrees(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self

    @property
    def wanted(self) -> dict[str, Any] | None:
        return self.json_schema.body if self.json_schema else {"type": "object"} if self.type == "json_object" else None


class Common(_Strict):
    model: str | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Count | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def sampling(self) -> Sampling:
        """Greedy, as `generate` is, unless a temperature or a truncation asks for a draw."""
        truncates = self.top_k is not None or self.top_p not in (None, 1)
        temperature = float(truncates) if self.temperature is None else self.temperature
        if temperature < 1e-30 or self.top_p == 0:
            return Sampling(repetition_penalty=self.repetition_penalty)
        key = keys.key(secrets.randbits(63) if self.seed is None else self.seed)
        return Sampling(key, self.repetition_penalty, temperature, self.top_k, self.top_p or 1.0)


class ChatRequest(Common):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None


class CompletionRequest(Common):
    prompt: Annotated[list[str | list[int]], Field(min_length=1, max_length=MOST_PROMPTS)]
    logprobs: Alternatives | None = None

    @pydantic.field_validator("prompt", mode="before")
    @classmethod
    def _several(cls, prompt: Any) -> Any:
        is_one = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and isinstance(prompt[0], int))
        return [prompt] if is_one else prompt


R = TypeVar("R", bound=Common)
_OBJECT = pydantic.TypeAdapter(dict[str, Any])


def parse(kind: type[R], body: bytes) -> R:
    """A null is the same as leaving a parameter out."""
    try:
        given = _OBJECT.validate_json(body).items()
        acting = {name: value for name, value in given if value not in (None, _NEUTRAL.get(name))}
        return kind.model_validate({name: value for name, value in acting.items() if name not in _OF_THE_CALLER})
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
    if not (place := ".".join(map(str, fault["loc"]))):
        raise Refusal(400, f"The body must be a JSON object. {fault['msg']}.")
    param = str(fault["loc"][0])[:100]
    if fault["type"] == "extra_forbidden":
        cure = f"Only {_NEUTRAL[place]!r} is." if place in _NEUTRAL else "Leave it out."
        raise Refusal(400, f"The parameter {place!r:.100} is not supported. {cure}", param, "unsupported_parameter")
    raise Refusal(400, f"{place:.100}: {fault['msg']}.", param, "invalid_value")
