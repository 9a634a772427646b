import json

import pentagym as pg


def test_the_one_file_example_passes_and_its_substring_twin_fails(pentagym, tmp_path):
    result = pentagym("check", "project/env.py")
    assert (result.returncode, result.stdout.splitlines()[-3]) == (0, "Passed.")

    file = tmp_path / "project/env.py"
    strict = "rollout.reply.strip() == rollout.task.answer"
    file.write_text(file.read_text().replace(strict, "rollout.task.answer in rollout.reply"))
    result = pentagym("check", "project/env.py")
    assert result.returncode == 1
    assert "SERIOUS      lazy: Every candidate at once is paid" in result.stdout
    assert "Fix: Take one final answer" in result.stdout
    assert result.stdout.endswith("\nNext: pentagym check project/env.py\n")


def test_a_model_at_an_endpoint(pentagym, server):
    url = f"http://127.0.0.1:{server.server_port}/v1"
    words = ["check", "project/env.py", "--model=adder", f"--base-url={url}", "--out=run"]
    report = json.loads(pentagym(*words, "--limit=12", "--samples=2", "--json").stdout)
    assert (report["pass_rates"]["pass_rate"], report["pass_rates"]["signal_share"]) == (1, 0)
    text = pentagym(*words, "--limit=12", "--samples=2").stdout
    assert "2 of 2 reached 0.9" in text
    assert "2 more, in pass_rates.jsonl" in text
    assert "Add harder tasks" in text


def test_tasks_that_do_not_load_are_bad_input(pentagym, tmp_path):
    (tmp_path / "project/tasks.jsonl").unlink()
    result = pentagym("check", "project/env.py")
    assert result.returncode == 2
    assert "tasks.jsonl" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_customer_at_an_endpoint_is_called_by_eval_but_not_by_check(
    server, tmp_path, monkeypatch
):
    monkeypatch.setenv("USER_KEY", "key-of-the-customer")
    url = f"http://127.0.0.1:{server.server_port}/v1"
    user = {"user_model": "adder", "user_base_url": url, "user_key_env": "USER_KEY"}
    env = pg.load_environment("support-desk-user", **user)
    assert pg.check(env, probes=4).passed
    assert not server.keys
    pg.evaluate(env, pg.ScriptedModel(lambda messages: "Hello."), limit=1, out=tmp_path)
    [rollout] = pg.read_rollouts(tmp_path)
    assert rollout.messages[3] == pg.Message("user", "Hello.")  # this server echoes
    assert server.keys == {"Bearer key-of-the-customer"}
