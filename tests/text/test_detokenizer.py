import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from dssd import Detokenizer
from tests.tiny import byte_level_tokenizer


def sentencepiece():
    pieces = ["<unk>", "▁", "▁red", "▁x", "a", "é", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


BYTES, PIECES = byte_level_tokenizer().backend_tokenizer, sentencepiece()
TEXTS = st.lists(
    st.text(max_size=4) | st.sampled_from([" red", " x", " ", "😀", "日本語", "\ufffd"])
)


def stream(tokenizer, ids, size=1):
    detokenizer, pieces = Detokenizer(tokenizer), []
    for at in range(0, len(ids), size):
        chunk = ids[at : at + size]
        pieces += detokenizer.feed(chunk, [str(at + i) for i in range(len(chunk))])
    return pieces + detokenizer.flush()


def joined(pieces):
    return "".join(text for text, _ in pieces)


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["byte level", "sentencepiece"])
@given(parts=TEXTS, size=st.integers(1, 9), skip=st.booleans())
@example(parts=["😀", " x"], size=1, skip=True)
@example(parts=["\ufffd" * 9, "😀"], size=1, skip=False)
def test_pieces_join_to_the_whole_decode_in_every_chunking(tokenizer, parts, size, skip):
    ids = tokenizer.encode("".join(parts), add_special_tokens=False).ids
    ids = ids[1:] if skip and tokenizer is PIECES else ids  # without the leading space
    pieces = stream(tokenizer, ids, size)
    assert joined(pieces) == tokenizer.decode(ids, skip_special_tokens=False)
    assert pieces == stream(tokenizer, ids)


@given(st.lists(st.integers(0, 330), max_size=80))
def test_any_byte_level_ids_join_to_the_whole_decode(ids):
    assert joined(stream(BYTES, ids)) == BYTES.decode(ids, skip_special_tokens=False)


def test_a_split_character_waits_and_takes_its_first_source():
    ids, detokenizer = BYTES.encode("🦊", add_special_tokens=False).ids, Detokenizer(BYTES)
    assert detokenizer.feed(ids[:-1], ["copy"] + ["head"] * (len(ids) - 2)) == []
    assert detokenizer.feed(ids[-1:], ["model"]) == [("🦊", "copy")]
    assert detokenizer.flush() == []


def test_a_stray_byte_spoils_nothing_after_it():
    ids = [PIECES.token_to_id(f"<0x{byte:02X}>") for byte in b"\x80" + "🦊".encode() + b"\xf0"]
    assert joined(stream(PIECES, ids)) == "\ufffd🦊\ufffd"


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["byte level", "sentencepiece"])
def test_stray_bytes_neither_stall_nor_grow_the_work(tokenizer):
    class Watched:
        id_to_token, encode = tokenizer.id_to_token, tokenizer.encode

        def decode(self, ids, **options):
            assert len(ids) <= 8
            return tokenizer.decode(ids, **options)

    stray = tokenizer.encode("\x80", add_special_tokens=False).ids[-1]
    assert len(joined(Detokenizer(Watched()).feed([stray] * 500, ["model"] * 500))) > 495
