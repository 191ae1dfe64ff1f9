//! A vocabulary of single bytes and a few longer tokens, and the questions that the tests ask of a grammar on it.

use std::ops::Range;
use std::sync::LazyLock;

use candle_core::{DType, Device, Tensor};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use sampling_engine::{BoxError, Dialect, RowError, Sampler, SamplingParams, Sequence, Vocabulary};
use serde_json::{Value, json};

/// The stop token. The bytes have the ids before it.
const STOP: u32 = 256;
/// The special tokens, which have the ids from [`STOP`] on.
const SPECIAL: [&str; 5] = ["<|stop|>", "<|a|>", "<|b|>", "<|\"|>", "｜DSML｜"];
/// The other long tokens. The first two are added markers, and the rest cross the borders between parts of a grammar.
const ORDINARY: [&str; 9] =
    ["<think>", "</think>", "\":", "\",\"", "\"}", "1,", "]}", "\n<", "></"];

/// The ids of the special and the added tokens.
const MARKERS: Range<usize> = STOP as usize..STOP as usize + SPECIAL.len() + 2;

/// A walk that has not ended after this many tokens is given up.
const LONGEST_WALK: usize = 250;

static PIECES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let long = SPECIAL.iter().chain(&ORDINARY).map(|piece| piece.as_bytes().to_vec());
    (0..=u8::MAX).map(|byte| vec![byte]).chain(long).collect()
});

static SAMPLER: LazyLock<Sampler> =
    LazyLock::new(|| Sampler::builder(PIECES.len()).vocabulary(Pieces).build());

struct Pieces;

impl Vocabulary for Pieces {
    fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        PIECES.get(id as usize).map(Vec::as_slice)
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, BoxError> {
        Ok(encode(text))
    }

    fn is_special(&self, id: u32) -> bool {
        (STOP..STOP + SPECIAL.len() as u32).contains(&id)
    }
}

/// Cuts a text into tokens, taking a long one wherever there is one.
pub fn encode(text: &str) -> Vec<u32> {
    let mut rest = text.as_bytes();
    let mut tokens = Vec::new();
    while let Some(&byte) = rest.first() {
        // A marker is never cut in two, as it would be by the token of a line break and `<`.
        let starts_marker = |at: usize| PIECES[MARKERS].iter().any(|it| rest[at..].starts_with(it));
        let long = (MARKERS.start..PIECES.len())
            .find(|&id| rest.starts_with(&PIECES[id]) && !(1..PIECES[id].len()).any(starts_marker));
        let token = long.map_or(byte.into(), |id| id as u32);
        tokens.push(token);
        rest = &rest[PIECES[token as usize].len()..];
    }
    tokens
}

/// The id of the token with this text.
pub fn id(text: &str) -> u32 {
    let [id] = encode(text)[..] else { panic!("{text} is not one token") };
    id
}

/// The settings for a structural tag with this format.
pub fn tagged(format: Value) -> Value {
    json!({"structural_tag": {"type": "structural_tag", "format": format}})
}

/// Returns the message of the typed error that a grammar is refused with.
#[track_caller]
pub fn refusal(settings: Value) -> String {
    Grammar::try_new(settings.clone()).err().unwrap_or_else(|| panic!("{settings} is accepted"))
}

/// A grammar that has compiled.
pub struct Grammar {
    settings: Value,
    start: Sequence,
}

impl Grammar {
    /// Compiles the grammar of some native settings, or returns the message of its refusal.
    pub fn try_new(mut settings: Value) -> Result<Self, String> {
        settings["stop_token_ids"] = json!([STOP]);
        let params = SamplingParams::parse(&settings.to_string(), Dialect::Native).unwrap().params;
        let start = SAMPLER.sequence(&params, &[STOP]).unwrap();
        match start.wait_for_grammar() {
            Ok(()) => Ok(Self { settings, start }),
            Err(RowError::Constraint { message, .. }) => {
                assert!(!message.contains("panic"), "{settings}: {message}");
                Err(message)
            }
            Err(other) => panic!("{settings}: {other}"),
        }
    }

    #[track_caller]
    pub fn new(settings: Value) -> Self {
        match Self::try_new(settings.clone()) {
            Ok(grammar) => grammar,
            Err(message) => panic!("{settings}: {message}"),
        }
    }

    #[track_caller]
    pub fn of_schema(schema: Value) -> Self {
        Self::new(json!({"json_schema": schema}))
    }

    #[track_caller]
    pub fn of_format(format: Value) -> Self {
        Self::new(tagged(format))
    }

    /// The tokens that can come next. It is a fault of the grammar if there are none, as it has then led to a dead end.
    fn mask(&self, sequence: &Sequence) -> Vec<u32> {
        let logits = Tensor::zeros(PIECES.len(), DType::F32, &Device::Cpu).unwrap();
        let row = SAMPLER.filtered_logits(&logits, [sequence]).unwrap().remove(0);
        let row = row.unwrap_or_else(|error| {
            panic!("{} after {:?}: {error}", self.settings, sequence.text())
        });
        let row = row.to_vec1::<f32>().unwrap();
        (0..).zip(row).filter(|(_, logit)| logit.is_finite()).map(|(id, _)| id).collect()
    }

    /// The message of the error that the first mask fails with.
    pub fn first_error(&self) -> String {
        let logits = Tensor::zeros(PIECES.len(), DType::F32, &Device::Cpu).unwrap();
        SAMPLER.filtered_logits(&logits, [&self.start]).unwrap().remove(0).unwrap_err().to_string()
    }

    /// The ASCII bytes that can follow `text`, and whether the output can end there.
    pub fn after(&self, text: &[u8]) -> (Vec<u8>, bool) {
        let mut sequence = self.start.clone();
        text.iter().for_each(|&byte| sequence.push(byte.into()).unwrap());
        if sequence.finish_reason().is_some() {
            return (Vec::new(), true);
        }
        let mask = self.mask(&sequence);
        ((0..128).filter(|&byte| mask.contains(&byte.into())).collect(), mask.contains(&STOP))
    }

    /// Whether the masks allow these tokens as a whole output. A start that they allow must have a way on.
    pub fn takes_tokens(&self, tokens: &[u32]) -> bool {
        let mut sequence = self.start.clone();
        for token in tokens {
            if sequence.finish_reason().is_some() || !self.mask(&sequence).contains(token) {
                return false;
            }
            sequence.push(*token).unwrap();
        }
        sequence.finish_reason().is_some() || self.mask(&sequence).contains(&STOP)
    }

    pub fn takes(&self, text: &str) -> bool {
        self.takes_tokens(&encode(text))
    }

    /// Asserts that each text can be the whole output.
    #[track_caller]
    pub fn allows(&self, texts: &[&str]) -> &Self {
        for text in texts {
            assert!(self.takes(text), "{} refuses {text:?}", self.settings);
        }
        self
    }

    /// Asserts that none of the texts can be the whole output.
    #[track_caller]
    pub fn refuses(&self, texts: &[&str]) -> &Self {
        for text in texts {
            assert!(!self.takes(text), "{} allows {text:?}", self.settings);
        }
        self
    }

    /// Draws tokens from the masks until the output ends, and returns its text. The result is `None` if that takes too long.
    pub fn walk(&self, rng: &mut StdRng) -> Option<String> {
        let mut sequence = self.start.clone();
        let mut bytes = Vec::new();
        for _ in 0..LONGEST_WALK {
            let mask = self.mask(&sequence);
            let token = *mask.choose_weighted(rng, |&token| weight(token, bytes.len())).unwrap();
            sequence.push(token).unwrap();
            if token != STOP {
                bytes.extend(&PIECES[token as usize]);
            }
            if sequence.finish_reason().is_some() {
                return Some(String::from_utf8(bytes).unwrap());
            }
        }
        None
    }
}

/// How likely a walk is to draw a token after `len` bytes. It favours escapes and the letters of the tests' keys and
/// patterns, and turns more and more to what closes a value.
fn weight(token: u32, len: usize) -> usize {
    match PIECES[token as usize][..] {
        _ if token == STOP => 1000,
        [b'"' | b'}' | b']' | b'@', ..] => 300 + 20 * len,
        [b',' | b':' | b'{' | b'[' | b'\\' | b'.' | b'-' | b'a'..=b'c' | b'x', ..] => 200,
        [b'0'..=b'9' | b'u' | b't' | b'n' | b'd', ..] => 50,
        [b' '..=b'~' | b'\n', ..] => 5,
        _ => 1,
    }
}
