"""What requests may say. Fields that are not named here, such as `temperature` and `seed`, are ignored."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, FiniteFloat, StrictInt

from lightning_rollout.chat.images import from_data_url

MAX_CHOICES = 128
MAX_REWARD = 1e12  # its square, in a gradient's norm, must fit fp32


def _refused(*harmless: Any) -> Any:
    """A validator for a field that would change the distribution. It passes only None and the `harmless` values."""

    def check(value: Any) -> Any:
        if value is not None and value not in harmless:
            raise ValueError("this is not supported, since training needs samples of the model's own distribution")
        return value

    return AfterValidator(check)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value or []


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Url(BaseModel):
    url: str


class _Image(BaseModel):
    type: Literal["image_url"]
    image_url: _Url


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any]


class _ToolCall(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[_Text | _Image, Field(discriminator="type")]] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_ToolCall] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None

    def for_model(self) -> dict[str, Any]:
        """The message as a dict. An image is decoded to bytes here, so nothing in a request is taken for a path."""
        message = self.model_dump(exclude_none=True)
        message.setdefault("content", "")
        if isinstance(self.content, list):
            for part in message["content"]:
                if part["type"] == "image_url":
                    url = part.pop("image_url")["url"]
                    part.update(type="image", image=from_data_url(url))
        return message


class _ToolFunction(BaseModel):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class _Tool(BaseModel):
    type: Literal["function"]
    function: _ToolFunction


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _CompletionRequest(BaseModel):
    """The fields that chat and text requests share."""

    model: str = "policy"
    n: Annotated[int, BeforeValidator(lambda value: 1 if value is None else value), Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]], BeforeValidator(_as_list), Field(max_length=16)
    ] = []
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    frequency_penalty: Annotated[Any, _refused(0)] = None
    presence_penalty: Annotated[Any, _refused(0)] = None
    repetition_penalty: Annotated[Any, _refused(1)] = None
    logit_bias: Annotated[Any, _refused({})] = None
    response_format: Annotated[Any, _refused({"type": "text"})] = None
    top_logprobs: Literal[0] | None = None


class Chat(_CompletionRequest):
    """The body of /v1/chat/completions."""

    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Tool] | None = None
    tool_choice: Annotated[Any, _refused("auto", "none", "required")] = None
    logprobs: bool | None = None


class Text(_CompletionRequest):
    """The body of /v1/completions."""

    prompt: Annotated[str, Field(min_length=1)] | Annotated[list[StrictInt], Field(min_length=1)]
    logprobs: Literal[0, 1] | None = None
    echo: Literal[False] | None = None
    suffix: None = None
    best_of: Literal[1] | None = None


_Name = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]


class Feedback(BaseModel):
    """The body of /feedback."""

    reward: Annotated[FiniteFloat, Field(ge=-MAX_REWARD, le=MAX_REWARD)]
    msg_ids: Annotated[list[str], Field(min_length=1, max_length=1024)]
    task_id: Annotated[_Name, Field(max_length=1024)]
    run_id: Annotated[_Name, Field(max_length=1024)] = "0"


class Commit(BaseModel):
    """The body of /commit."""

    task_ids: Annotated[list[_Name], Field(max_length=4096)] | None = None
