from dssd.text.transcript import Transcript
from tests.tiny import byte_level_tokenizer

TOKENIZER = byte_level_tokenizer()


def feed(transcript, text):
    ids = TOKENIZER.encode(text, add_special_tokens=False)
    kept, pieces = transcript.feed(ids)
    return TOKENIZER.decode(ids[:kept]), "".join(part for part, _ in pieces)


def test_the_earliest_stop_string_in_a_block_wins():
    transcript = Transcript(TOKENIZER, (), ["three", "two"])
    assert feed(transcript, "one two three") == ("one two", "one ")
    assert transcript.stopped
    assert transcript.flush() == []


def test_what_may_begin_a_stop_string_is_held_until_it_does_not():
    transcript = Transcript(TOKENIZER, (), ["two three"])
    assert feed(transcript, "one two")[1] == "one "
    assert feed(transcript, " red two")[1] == "two red "
    assert "".join(part for part, _ in transcript.flush()) == "two"


def test_an_end_token_releases_what_was_held_and_is_not_shown():
    transcript = Transcript(
        TOKENIZER, {TOKENIZER.convert_tokens_to_ids("<|im_end|>")}, ["two three"]
    )
    assert feed(transcript, "one two<|im_end|>red") == ("one two<|im_end|>", "one two")
