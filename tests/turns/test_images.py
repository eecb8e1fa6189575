"""Images in what an environment, a tool or a program says."""

import base64
import json

import gymnasium as gym
import numpy as np
import openai
import pytest
import tiny_vision as vlm
from mcp.server import MCPServer
from mcp.types import ImageContent, TextContent
from tiny_vision import ask, picture

from textenv.core.prompt_format import PromptFormat
from textenv.data import Prompt, load_demonstrations
from textenv.data.images import images_of, read_image
from textenv.errors import EnvironmentFailure, InputError
from textenv.lm.loading import load_tokenizer
from textenv.rollouts import write_demonstrations
from textenv.turns import from_gymnasium, mcp_tools

FIRST, SECOND = (read_image(picture(seed), "") for seed in (0, 1))
CALL = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(vlm.processor("llava"))


def play(env, *turns):
    """Says each turn, and returns the info after each, beginning with that of the reset."""
    infos = [env.reset(seed=0)[1]]
    for text in turns:
        for token in [*env.tokenizer.encode(text, split_special_tokens=True), env.tokenizer.eos_token_id]:
            *_, info = env.step(token)
        infos.append(info)
    env.close()
    return infos


def shown(info):
    return [placed.image for placed in info.get("images", ())]


def saying(*replies):
    class Environment:
        def reset(self, *, seed=None, options=None):
            self.left = list(replies[1:])
            return replies[0], {}

        def step(self, text):
            return (self.left.pop(0), 0.0, False, False, {}) if self.left else (None, 1.0, True, False, {})

    return Environment


def test_an_environment_shows_an_image_a_list_of_parts_or_a_path(tokenizer, tmp_path):
    picture(1).save(tmp_path / "second.png")
    parts = ask(np.asarray(picture(0)), "and")["content"]
    by_path = [{"role": "user", "content": [{"type": "image", "path": str(tmp_path / "second.png")}]}]
    env = gym.make("TextGen-Turns-v0", tokenizer=tokenizer, environment=saying(picture(0), parts, by_path))
    infos = play(env, "a", "b", "c")
    assert shown(infos[0]) == [FIRST]
    assert shown(infos[2]) == images_of(infos[3]["messages"]) == [FIRST, FIRST, SECOND]

    write_demonstrations(tmp_path / "played.jsonl", env, infos[3:])
    last = load_demonstrations(tmp_path / "played.jsonl").items[-1]
    assert images_of(last.prompt.messages) == [FIRST, FIRST, SECOND]


def test_a_damaged_image_is_the_environments_failure(tokenizer):
    env = gym.make("TextGen-Turns-v0", tokenizer=tokenizer, environment=saying("go", [ask(b"\x89PNG")]))
    with pytest.raises(EnvironmentFailure, match="damaged"):
        play(env, "a")


def test_an_image_for_a_text_model_is_refused():
    env = gym.make("TextGen-Turns-v0", tokenizer=vlm.tokenizer(), environment=saying("go", picture(0)))
    with pytest.raises(InputError, match="text model"):
        play(env, "a")


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen2_vl"])
@pytest.mark.parametrize("role", ["user", "assistant", "tool"])
def test_text_that_spells_a_placeholder_stays_text(family, role):
    prompt_format = PromptFormat(load_tokenizer(vlm.processor(family)))
    chat = [ask(FIRST), ask("<boi><image> <ima", "ge>", role=role), ask("<im", "age>", SECOND)]
    [ids] = prompt_format.encode([Prompt(messages=chat)])
    [plain] = prompt_format.encode([Prompt(messages=[ask(FIRST), ask(SECOND)])])
    for token in {vlm.IMAGE, vlm.BOI}.intersection(map(int, plain)):
        assert list(map(int, ids)).count(token) == list(map(int, plain)).count(token)


def with_tool(tokenizer, result):
    def look():
        """Looks."""
        return result

    return gym.make("TextGen-Turns-v0", tokenizer=tokenizer, tools=[look], prompts=["go"], max_new_tokens=80)


@pytest.mark.parametrize(
    "result", [picture(0), ["seen:", picture(0)], ask(np.asarray(picture(0)))["content"]]
)
def test_a_tool_returns_an_image(result, tokenizer):
    assert shown(play(with_tool(tokenizer, result), CALL)[1]) == [FIRST]


def test_no_text_from_a_tool_is_opened_as_a_path(tokenizer, tmp_path):
    picture(1).save(tmp_path / "private.png")
    part = {"type": "image", "path": str(tmp_path / "private.png")}
    for result, told in (([part], "private.png"), ([picture(0), part], "not fetched or opened")):
        *_, last = play(with_tool(tokenizer, result), CALL, "a")
        assert not shown(last) and told in last["messages"][-2]["content"]


def test_an_mcp_tool_returns_an_image(tokenizer):
    server = MCPServer("camera")

    @server.tool(structured_output=False)
    def look():
        """Looks."""
        data = base64.b64encode(FIRST.source).decode()
        return [TextContent(text="seen:"), ImageContent(data=data, mime_type="image/png")]

    env = gym.make("TextGen-Turns-v0", tokenizer=tokenizer, tools=mcp_tools(server), prompts=["go"])
    *_, last = play(env, CALL, "a")
    assert last["messages"][-2]["content"] == ask("seen:", FIRST)["content"]
    assert shown(last) == [FIRST]


class Lamp(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012
    action_space = observation_space = gym.spaces.Discrete(2)

    def __init__(self, render_mode):
        self.render_mode = render_mode
        self.frame = np.array(picture(0))

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.frame[:] = picture(action)  # It draws into the same array.
        return action, 0.0, action == 0, False, {}

    def render(self):
        return self.frame


def test_a_gymnasium_env_shows_its_frames(tokenizer):
    environment = from_gymnasium(Lamp, ["off", "on"], instructions="a lamp", render_mode="rgb_array")
    infos = play(gym.make("TextGen-Turns-v0", tokenizer=tokenizer, environment=environment), "on", "off")
    assert shown(infos[1]) == [FIRST, SECOND]
    assert "a lamp" in infos[0]["prompt"][0]["content"][1]["text"]


def test_a_program_sends_data_urls_and_nothing_else(tokenizer, tmp_path):
    picture(1).save(tmp_path / "private.png")
    refusals = []

    def program(base_url, api_key, prompt):
        client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0)
        for url in (f"{base_url}/a.png", str(tmp_path / "private.png"), "data:image/png;base64,AAAA"):
            content = [{"type": "image_url", "image_url": {"url": url}}]
            with pytest.raises(openai.BadRequestError) as error:
                client.chat.completions.create(model="", messages=[{"role": "user", "content": content}])
            refusals.append(str(error.value))
        said = client.chat.completions.create(model="", messages=prompt).choices[0].message.content
        # The same words, and another image in the first one's place.
        content = [
            {"type": "input_image", "image_url": SECOND.data_url()},
            {"type": "input_text", "text": "what?"},
        ]
        later = [{"role": "assistant", "content": said}, {"role": "user", "content": "sure?"}]
        client.responses.create(model="", input=[{"role": "user", "content": content}, *later])
        return 1.0

    rows = [{"prompt": "what?", "image": picture(0)}]
    infos = play(gym.make("TextGen-Program-v0", tokenizer=tokenizer, program=program, prompts=rows), "a", "b")
    assert [shown(info) for info in infos[:2]] == [[FIRST], [SECOND]]
    assert ["not fetched" in text for text in refusals] == [True, True, False] and "damaged" in refusals[2]
    assert "base64" not in json.dumps(infos[2]["messages"], default=str)
