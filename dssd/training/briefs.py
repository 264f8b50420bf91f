"""Beginnings for the requests that a model writes to itself.

The model finishes each request and then answers it. A brief only steers the kind of work, so that
the corpus has documents to quote, code, sums and other languages as well as conversation.
"""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Brief:
    opening: str  # the request starts with this
    least: int = 0  # the model goes on for at least this many tokens ...
    most: int = 70  # ... and at most about this many
    closing: str = ""  # then this is added


def _options(text: str) -> list[str]:
    return [option.strip() for option in text.split("|")]


TOPICS = _options("""
    football | a court case | an election | a rescue at sea | a hospital | a rock band | a film
    | a television series | the Roman Empire | a world war | a river | a mountain range | farming
    | a school | interest rates | a start-up | an airline | a storm | a police investigation
    | the human heart | vaccines | the solar system | electricity | evolution | a famous novel
    | a painter | a religion | a king | the constitution | cooking | a holiday abroad | tennis
    | basketball | a video game | smartphones | machine learning | climate | wildlife | a museum
    | a railway | housing | an actress | a president | the Olympics | chemistry | philosophy
    | a family dispute | a charity | sleep | job interviews | a city council | an island | language
""")
LANGUAGES = {
    "French": "Le | La | Les | Selon | Il | Nous | Depuis | Pour",
    "German": "Der | Die | Das | Nach | Es | Wir | Seit | Im",
    "Spanish": "El | La | Los | Según | En | Desde | Para | Cuando",
    "Italian": "Il | La | Gli | Secondo | Nel | Dopo",
    "Portuguese": "O | Os | Segundo | Na | Depois | Quando",
}
DOCUMENTS = _options("""
    news report | news story | encyclopedia entry | magazine article | blog post | history
    | interview | review | email | press release
""")
FIRST_WORDS = _options("The | A | In | On | When | After | Last | More than | It | For | Two | Mr")
READING_TASKS = _options("""
    Summarize the text above. | Give me the main points. | Write a short summary of this.
    | What happened, and who was involved? | When and where did this take place?
    | Which facts does the text give? | Explain this in simpler words. | What is this about?
    | List the names and numbers in the text, and say what each refers to.
""")
EDITS = _options("""
    Fix the grammar in | Make more formal | Shorten | Rewrite in a friendly tone | Proofread
    | Turn into a list | Extract the key facts as JSON from
""")
QUESTIONS = _options("""
    Who was | Who wrote | Who played | Who won | When did | When was | Where is | Where does
    | What is | What are | Which | How many | How does | How do I | Why do | What is the difference
    | Can you explain | Is it true that | What would happen if
""")
WRITING = _options("""
    Write a short story | Write a poem | Write an email | Write a blog post | Give me five tips
    | Write a dialogue | Compare two views | Make a plan | Pretend you are an expert and talk
    | I need advice | Describe a scene | Write a speech
""")
NAMES = _options("""
    Maria | Tom | A farmer | A shop | Priya | A train | Each student | Omar | A baker | Lin | Grace
    | A school | Ben and his sister | A tank | A company
""")
AMOUNTS = _options("has | buys | sells | earns $ | needs | spends $ | makes | uses")
CODING = _options("""
    Write a Python function that | Write a JavaScript function to | Write a C++ program that
    | Write a SQL query to | Implement a class in Java that | How do I use Python to
    | Write a bash script that | Solve the equation | Find the probability that
""")
CODE_TASKS = _options("""
    Add comments to this code | Find the bug in this code | Explain this code
    | Refactor this code | Write tests for this code | Make this code handle errors
""")


def draw_brief(rng: random.Random) -> Brief:
    pick = rng.choice
    topic, language = pick(TOPICS), pick(list(LANGUAGES))
    document = f"{pick(DOCUMENTS)} about {topic}"
    start = f":\n\n{pick(FIRST_WORDS)}"
    foreign = pick(_options(LANGUAGES[language]))
    amount = f"{pick(AMOUNTS)} {rng.randint(2, 120)}".replace("$ ", "$")
    weighted = [
        (3, Brief(f"Here is a {document}{start}", 130, 260, f"\n\n{pick(READING_TASKS)}")),
        (1, Brief(f"Summarize this {document}{start}", 130, 260)),
        (2, Brief(f"Use this {document} to answer{start}", 110, 220, f"\n\n{pick(READING_TASKS)}")),
        (2, Brief(f"{pick(EDITS)} this {document}{start}", 40, 110)),
        (3, Brief(f"Put this {language} sentence on {topic} into English: {foreign}", 12, 40)),
        (1, Brief(f"How do you say this in {language}? {pick(FIRST_WORDS)}", 10, 40)),
        (4, Brief(pick(QUESTIONS), 0, 24)),
        (2, Brief(f"I have a question about {topic}. {pick(QUESTIONS)}", 0, 40)),
        (3, Brief(f"{pick(WRITING)} about {topic}", 0, 50)),
        (4, Brief(f"{pick(NAMES)} {amount}", 25, 80)),
        (2, Brief(pick(CODING))),
        (
            1,
            Brief(f"{pick(CODE_TASKS)}:\n\n```python\n{pick(['def', 'class', 'import'])}", 50, 140),
        ),
        (1, Brief("")),
    ]
    weights, briefs = zip(*weighted, strict=True)
    brief: Brief = rng.choices(briefs, weights)[0]
    return brief
