"""Find the secret word among twenty in four guesses, from clues about each guess's letters."""

import re
from collections import Counter
from functools import partial
from random import Random

import pentagym as pg

GUESSES, CHOICES = 4, 20
RULES = (
    f"Find the secret word in {GUESSES} guesses. Reply with one word and nothing else. You then "
    "get a mark for each letter: G is in the right place, Y is elsewhere in the word, - is not."
)
WORDS = re.findall(
    r"\w+",
    """
    bake band bank barn bean bear belt bird boat bone book cake calm camp card cart cave city clay
    coal coat coin cold cord corn crab crow dart deer desk dish door dove drum duck dust farm fern
    fire fish flag foam fork frog game gate gift goat gold hair hand harp hawk heat herb hill home
    hook horn iron kite knot lake lamb lamp land leaf lime lion loaf lock mail meal milk mint moon
    moth nail nest note oven park path pear pine plum pond rain reed rice ring road rock roof rope
    rose sail salt sand seal seed ship shoe silk snow soap sock soup star swan tail tent tide town
    tree vase vine wall wave wind wolf wood wool yard
    """,
)


def clue(guess: str, secret: str) -> str:
    """A letter of the secret earns one mark at most, and a G comes before a Y."""
    spare = Counter(s for g, s in zip(guess, secret, strict=True) if g != s)
    marks = ""
    for g, s in zip(guess, secret, strict=True):
        marks += "G" if g == s else "Y" if spare[g] > 0 else "-"
        spare[g] -= g != s
    return " ".join(marks)


async def play(episode: pg.Episode) -> None:
    messages = [pg.Message("system", RULES), *episode.task.messages]
    episode.state = False
    for _ in range(GUESSES):
        reply = await episode.chat(messages)
        guess = reply.content.lower().strip(" \n.!\"'*`")
        if guess == episode.task.answer:
            episode.state = True
            return
        valid = re.fullmatch("[a-z]{4}", guess)
        text = clue(guess, episode.task.answer) if valid else "Reply with one four-letter word."
        messages += [reply, pg.Message("user", text)]


def found(rollout: pg.Rollout) -> float:
    return float(rollout.state)


def make_task(pool: list[str], random: Random) -> pg.Task:
    words = sorted(random.sample(pool, CHOICES))
    return pg.Task(f"The secret is one of: {' '.join(words)}", answer=random.choice(words))


def reference(task: pg.Task, messages: list[pg.Message]) -> str:
    """Of the words that fit the clues, the one that leaves fewest at worst. It does not peek."""
    words = messages[1].content.partition(": ")[2].split()
    for guess, marks in zip(messages[2::2], messages[3::2], strict=True):
        words = [word for word in words if clue(guess.content, word) == marks.content]
    return min(words, key=lambda guess: max(Counter(clue(guess, w) for w in words).values()))


held_out = WORDS[::3]  # whole words, so that recalling a secret does not help
env = pg.Environment(
    pg.tasks.generate(partial(make_task, [word for word in WORDS if word not in held_out]), 800),
    eval_tasks=pg.tasks.generate(partial(make_task, held_out), 100, seed=1),
    harness=play,
    reward=found,
    max_tokens=16,
    reference=reference,
)
