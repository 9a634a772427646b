import json

import pytest
from logged_agent import ANSWER, ASK, calling, imported, lines, result, said

import pentagym as pg

BODY = "Zx81" * 9
SECRETS = [  # put together here, so that scanners do not take this file for a leak
    *(f"{start}{BODY}" for start in ("sk-", "sk-ant-api03-", "ghp_", "hf_", "AIza", "xoxb-")),
    "AKIA" + BODY[:16].upper(),
    f"eyJ{BODY}.eyJ{BODY}.{BODY}",
    f"Authorization: Bearer {BODY}",
    f"postgres://app:{BODY}@db/shop",
    f"export DB_PASSWORD={BODY}",
    f"My password is {BODY}.",
    f'{{"client_secret": "{BODY}"}}',
    f"-----BEGIN RSA PRIVATE KEY-----\n{BODY}\n{BODY}\n-----END RSA PRIVATE KEY-----",
]


def everywhere(text):
    nested = json.dumps({"log": json.dumps({"line": f"\n{text}"})})
    messages = [
        said("system", text),
        said("user", f"Use {text}"),
        calling(arguments={"a": f"\n{text}"}),
    ]
    messages += [result(nested), ANSWER | {"reasoning_content": text}]
    tools = [{"name": "find", "description": text, "parameters": {"title": text}}]
    return {
        "messages": messages,
        "tools": tools,
        "answer": text,
        "notes": [{"a": text}],
        "error": text,
    }


def written(folder):
    return "".join(path.read_text() for path in folder.glob("*/run/*"))


@pytest.mark.parametrize("secret", SECRETS)
def test_a_secret_reaches_no_file_and_no_message(tmp_path, secret):
    row = json.dumps(everywhere(secret) | {"headers": {"x-api-key": "Zx81"}})
    found, (rollout,) = imported(tmp_path, f"{row}\n{row[:-9]}\n")
    assert "zx81" not in (written(tmp_path) + str(found)).lower()
    assert found.masked["secrets"] and found.skipped == 1
    assert "[redacted]" in json.loads(rollout.tool_calls[0].arguments)["a"]
    assert json.loads(json.loads(rollout.messages[3].content)["log"])


def test_an_error_does_not_quote_the_file(tmp_path):
    with pytest.raises(pg.InputError, match="not valid JSON") as caught:
        imported(tmp_path, f'{{\n"key": "sk-{BODY}" oops}}', "a.json")
    assert "Zx81" not in str(caught.value)


def test_secrets_can_be_kept(tmp_path):
    imported(tmp_path, [everywhere(SECRETS[0])], keep_secrets=True)
    assert SECRETS[0] in written(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "password = read_password(user1)",
        "The task-management-and-planning-2024 board",
        '{"api_key": "${KEY}", "password": 1234567, "max_tokens": 4096000}',
        "Order 4155550123 for $1,250.00 on 2024-05-20 at 10:30, from 10.0.0.1",
        "pip install pandas@2.1 for HAT136, id 550e8400-0123-4567-8901-446655440000",
    ],
)
def test_ordinary_text_is_left_alone(tmp_path, text):
    rows = [{"messages": [said("user", text), ANSWER]}]
    assert imported(tmp_path, rows, mask_contacts=True)[1][0].messages[0].content == text


def test_contacts_get_the_same_stand_in_however_they_are_written(tmp_path):
    ask = said("user", "I am Ann@Shop.org on 4155550123, or\n(415) 555-0123. Not bo@shop.org.")
    arguments = {
        "email": "ann@shop.org",
        "phone": 4155550123,
        "note": "\nann@shop.org\n+14155550123",
    }
    later = [ASK, said("assistant", "Write to bo@shop.org, or ring +44 20 7946 0958")]
    rows = [
        {"messages": [ask, calling(arguments=arguments)], "phone": "4155550123"},
        {"messages": later},
    ]
    _, (first, second) = imported(tmp_path, rows, mask_contacts=True)
    assert first.messages[0].content == (
        "I am person1@example.com on 4550000001, or\n(455) 000-0001. Not person2@example.com."
    )
    assert json.loads(first.tool_calls[0].arguments) == {
        "email": "person1@example.com",
        "phone": 4550000001,
        "note": "\nperson1@example.com\n+14550000001",
    }
    assert second.reply == "Write to person2@example.com, or ring +44 25 5000 0002"
    assert "0123" not in written(tmp_path).replace(str(tmp_path), "")
    assert imported(tmp_path, lines(rows))[1][0].messages[0].content == ask["content"]
