//! Parameters that hold text, and the vocabularies that resolve them.

use sampling_engine::{BoxError, Sampler, TokenizerVocabulary, Vocabulary, Warning};
use serde_json::{Value, json};

use crate::{params, tensor};

const PIECES: [&str; 8] = ["no", " no", "pe", "a\n", "\n", ":", "é", "x"];

/// Takes the first piece that fits.
struct Pieces;

impl Vocabulary for Pieces {
    fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        PIECES.get(id as usize).map(|piece| piece.as_bytes())
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, BoxError> {
        if text.is_empty() {
            return Ok(vec![]);
        }
        let id = PIECES.iter().position(|piece| text.starts_with(piece)).ok_or("no such piece")?;
        Ok([vec![id as u32], self.encode(&text[PIECES[id].len()..])?].concat())
    }
}

/// The tokens that the settings lower, out of nine.
fn lowered(yaml: &str, history: &[u32]) -> Vec<u32> {
    let sampler = Sampler::builder(9).vocabulary(Pieces).build();
    let sequence = sampler.sequence(&params(yaml), history).unwrap();
    assert_eq!(sequence.warnings(), []);
    let row = sampler.filtered_logits(&tensor(&[0f32; 9]), [&sequence]).unwrap().remove(0);
    let logits = row.unwrap().to_vec1::<f32>().unwrap();
    (0..9).filter(|&id| logits[id as usize] < 0.0).collect()
}

#[test]
fn a_bad_word_is_banned_with_and_without_a_leading_space() {
    assert_eq!(lowered("bad_words: [' no']", &[]), [0, 1]);
    assert_eq!(
        [0, 1, 7].map(|last| lowered("bad_words: [nope]", &[last])),
        [vec![2], vec![2], vec![]]
    );
}

#[test]
fn every_token_that_contains_a_breaker_is_one() {
    // Every token has followed token 8.
    let history: Vec<u32> = (0..8).flat_map(|id| [8, id]).chain([8]).collect();
    let dry = |more: &str| {
        lowered(&format!("dry_multiplier: 1\ndry_allowed_length: 1\n{more}"), &history)
    };
    assert_eq!(dry(""), [0, 1, 2, 6, 7]);
    assert_eq!(dry("dry_breaker_ids: [7]"), [0, 1, 2, 6]);
    assert_eq!(dry("dry_sequence_breakers: []"), [0, 1, 2, 3, 4, 5, 6, 7]);
    // "op" only spans two tokens.
    assert_eq!(dry("dry_sequence_breakers: [no, op, é]"), [2, 3, 4, 5, 7]);
}

#[test]
fn text_that_cannot_be_resolved_is_reported() {
    let error = |sampler: Sampler| {
        sampler.sequence(&params("bad_words: [q]"), &[]).unwrap_err().to_string()
    };
    assert!(
        error(Sampler::new(9))
            .starts_with("bad_words holds text, but the sampler has no vocabulary")
    );
    assert_eq!(
        error(Sampler::builder(9).vocabulary(Pieces).build()),
        "an entry in bad_words is \"q\", but must be text that the vocabulary can encode (no such piece)"
    );
    for (yaml, warns) in [
        ("dry_multiplier: 1", true),
        ("dry_multiplier: 1\ndry_breaker_ids: [1]\ndry_sequence_breakers: [a]", true),
        ("dry_multiplier: 1\ndry_breaker_ids: [1]", false),
        ("dry_multiplier: 1\ndry_sequence_breakers: []", false),
        ("dry_sequence_breakers: [a]", false),
    ] {
        let sequence = Sampler::new(9).sequence(&params(yaml), &[]).unwrap();
        assert_eq!(sequence.warnings() == [Warning::BreakersNeedVocabulary], warns, "{yaml}");
    }
}

fn bpe(pieces: &[&str], merges: &[&str], mut parts: Value) -> TokenizerVocabulary {
    let vocab: Value =
        pieces.iter().zip(0..).map(|(piece, id)| (piece.to_string(), json!(id))).collect();
    parts["model"] =
        json!({"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": true});
    TokenizerVocabulary::from_json(parts.to_string()).unwrap()
}

fn all_bytes(vocabulary: &TokenizerVocabulary) -> Vec<&[u8]> {
    (0..).map_while(|id| vocabulary.token_bytes(id)).collect()
}

#[test]
fn a_byte_level_tokenizer_gives_raw_bytes() {
    let level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let added = json!([{"id": 6, "content": "<é>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false}]);
    let parts = json!({"pre_tokenizer": level, "decoder": level, "added_tokens": added});
    // The tokenizer's own decoder reads an added token as bytes too.
    let vocabulary = bpe(&["a", "Ġ", "Ġa", "Ċ", "Ã", "©"], &["Ġ a"], parts);
    assert_eq!(
        all_bytes(&vocabulary),
        [&b"a"[..], b" ", b" a", b"\n", b"\xC3", b"\xA9", b"<\xE9>"]
    );
    assert_eq!(vocabulary.encode("a aé").unwrap(), [0, 2, 4, 5]);
}

#[test]
fn a_sentencepiece_tokenizer_adds_no_space_of_its_own() {
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
    let parts = json!({
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]},
        "decoder": {"type": "Sequence", "decoders": [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]},
    });
    let vocabulary = bpe(&["a", "▁", "▁a", "<0x0A>", "<0xC3>"], &["▁ a"], parts);
    assert_eq!(all_bytes(&vocabulary), [&b"a"[..], b" ", b" a", b"\n", b"\xC3"]);
    assert_eq!(["a", " a", "\n"].map(|text| vocabulary.encode(text).unwrap()), [[0], [2], [3]]);
}

#[test]
fn an_unreadable_tokenizer_is_an_error() {
    let message = TokenizerVocabulary::from_file("missing.json").unwrap_err().to_string();
    assert!(message.starts_with("cannot read the tokenizer: missing.json"), "{message}");
    assert!(TokenizerVocabulary::from_json("{}").is_err());
}
