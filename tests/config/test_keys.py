import pytest

from textenv.config.keys import find_keys, hide, public_url, redact

KEY = "Zq7-made-up"


def settings(key):
    return [
        f"http://127.0.0.1/mcp?v=1&api_key={key}&b=2",
        f"http://127.0.0.1/mcp?clientSecret={key}",
        f"postgres://me:{key}@127.0.0.1/db",
        f"https://{key}@127.0.0.1",
        f"python server.py --api-key {key} --port 1",
        f"python server.py --token='{key}'",
        f"server key={key}",
        f"env GITHUB_TOKEN={key} node server.js",
        f"proxy --header 'Authorization: Bearer {key}'",
        f'proxy --config \'{{"apiKey": "{key}"}}\'',
        ["proxy", "--key", key, "--port", 1],
        ["proxy", "-H", f"X-Api-Key: {key}"],
        {"env": {"environment": {"init_args": {"headers": {"Authorization": f"Bearer {key}"}}}}},
        {"tools": [{"init_args": {"server": {"args": ["--secret", key]}}}]},
        {"env": {"program": ["node", "agent.js", "--api-key", key]}},
        {"server": {"env": {"HF_TOKEN": key}}},
        {"init_args": {"api_key": key}},
        {"prompts": f"https://127.0.0.1/rows.csv?token={key}"},
    ]


@pytest.mark.parametrize(
    ("literal", "hidden", "variable"), list(zip(*map(settings, [KEY, "[key]", "${NAME}"]), strict=True))
)
def test_a_literal_key_is_found_and_hidden_and_a_variable_is_kept(literal, hidden, variable):
    assert find_keys(literal) == [KEY]
    assert redact(literal) == hidden
    assert find_keys(variable) == find_keys(hidden) == []
    assert redact(variable) == variable


@pytest.mark.parametrize(
    "value",
    [
        "Unknown key: monkey=3",
        "sorted(rows, key=lambda row: row.size)",
        "server --max-tokens 5 --no-auth data --auth --port 1 --key-file a.pem",
        {"api_key_env": "MY_KEY", "api_key_query": "key", "eos_token": "</s>", "answer_key": "a"},
        {"prompts": ["Set key=3", "--token x"]},
    ],
)
def test_what_is_no_key_is_kept(value):
    assert redact(value) == value


def test_a_quoted_key_is_hidden_if_a_setting_or_the_environment_has_it(monkeypatch):
    monkeypatch.setenv("MOCK_TOKEN", "Xv91/made+up")
    text = f"{KEY} and Xv91%2Fmade%2Bup are wrong"
    assert redact(hide(text, [KEY])) == "[key] and [key] are wrong"


def test_a_public_url_has_no_user_query_or_key_in_its_path():
    url = f"http://me:{KEY}@127.0.0.1:80/s/{'a1' * 12}/mcp?k={KEY}"
    assert public_url(url) == "http://127.0.0.1:80/s/[key]/mcp"
