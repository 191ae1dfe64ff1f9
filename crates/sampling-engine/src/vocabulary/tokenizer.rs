//! The vocabulary of a `tokenizer.json`.
//!
//! A *piece* is a token as that file writes it, such as `▁the` or `<0x0A>`. The file's decoder says which bytes a piece
//! stands for.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use sampling_params::range::MAX_VOCAB_SIZE;
use tokenizers::{Decoder, DecoderWrapper, Tokenizer};

use super::respelt::Respelt;
use crate::{BoxError, Vocabulary};

/// A [`Vocabulary`] from a Hugging Face `tokenizer.json`: byte-level, SentencePiece or WordPiece.
///
/// It reads the file itself, so your own copy of the `tokenizers` crate can be of any version.
pub struct TokenizerVocabulary {
    tokenizer: Tokenizer,
    /// Each token's bytes in the middle of a text, by id. An id with no token has `None`.
    bytes: Vec<Option<Vec<u8>>>,
    /// The ids of the control tokens.
    special: HashSet<u32>,
    /// The bytes at the start of a text, for the tokens that are spelt differently there.
    openings: HashMap<u32, Vec<u8>>,
    /// The tokens that old snapshots spell differently. The field is never read, but those snapshots can find the list
    /// only while it is held.
    _respelt: Arc<Respelt>,
}

/// The error for a tokenizer that cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("cannot read the tokenizer: {0}")]
pub struct TokenizerError(BoxError);

impl From<TokenizerError> for candle_core::Error {
    fn from(error: TokenizerError) -> Self {
        Self::wrap(error)
    }
}

impl TokenizerVocabulary {
    /// Reads a `tokenizer.json`.
    ///
    /// # Errors
    ///
    /// Returns an error if the file cannot be read, does not describe a tokenizer, or has a token id
    /// of 2²⁴ or more.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, TokenizerError> {
        let path = path.as_ref();
        let json = std::fs::read(path)
            .map_err(|error| TokenizerError(format!("{}: {error}", path.display()).into()))?;
        Self::from_json(json)
    }

    /// Reads the contents of a `tokenizer.json`, as `Tokenizer::to_string` also gives them.
    ///
    /// # Errors
    ///
    /// Returns an error if `json` does not describe a tokenizer, or has a token id of 2²⁴ or more.
    pub fn from_json(json: impl AsRef<[u8]>) -> Result<Self, TokenizerError> {
        Tokenizer::from_bytes(json).and_then(Self::new).map_err(TokenizerError)
    }

    /// Decodes every piece once, so that a step only has to look up a token's bytes.
    fn new(mut tokenizer: Tokenizer) -> Result<Self, BoxError> {
        // Some files keep the truncation and padding that they were trained with, which would change what is encoded.
        tokenizer.with_padding(None).with_truncation(None)?;
        let added = tokenizer.get_added_tokens_decoder();
        let alphabet = byte_level_alphabet();
        let mut bytes = Vec::new();
        let mut openings = HashMap::new();
        let mut respelt = Respelt::default();
        for (piece, id) in tokenizer.get_vocab(true) {
            if id as usize >= MAX_VOCAB_SIZE {
                return Err(format!("token id {id} is not below {MAX_VOCAB_SIZE}").into());
            }
            let index = id as usize;
            if index >= bytes.len() {
                bytes.resize(index + 1, None);
            }
            let Some(decoder) = tokenizer.get_decoder() else {
                bytes[index] = Some(piece.into());
                continue;
            };
            let mid_text = decode(piece.clone().into(), decoder, &alphabet)?;
            // A byte-level decoder spells a piece in the same way wherever it stands.
            if !matches!(decoder, DecoderWrapper::ByteLevel(_))
                && let Some(opening) = decode_opening(&piece, decoder, &alphabet)?
                && opening != mid_text
            {
                openings.insert(id, opening);
            }
            if let Some(former) = former_spelling(piece, added.contains_key(&id), decoder) {
                respelt.add(id, former.into_bytes(), &mid_text);
            }
            bytes[index] = Some(mid_text);
        }
        let special = added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id).collect();
        Ok(Self { tokenizer, bytes, special, openings, _respelt: respelt.publish() })
    }

    /// Encodes `text` as a whole text, without special tokens. The tokenizer may put a space before it.
    fn encode_as_is(&self, text: &str) -> Result<Vec<u32>, BoxError> {
        Ok(self.tokenizer.encode(text, false)?.get_ids().to_vec())
    }

    /// Returns the end of `ids` whose bytes are exactly `text`, if there is one.
    fn suffix_spelling<'a>(&self, ids: &'a [u32], text: &str) -> Option<&'a [u32]> {
        let mut unspelt = text.as_bytes();
        let mut start = ids.len();
        while !unspelt.is_empty() {
            start = start.checked_sub(1)?;
            unspelt = unspelt.strip_suffix(self.token_bytes(ids[start])?)?;
        }
        Some(&ids[start..])
    }
}

impl Vocabulary for TokenizerVocabulary {
    fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        self.bytes.get(id as usize)?.as_deref()
    }

    fn opening_bytes(&self, id: u32) -> Option<&[u8]> {
        self.openings.get(&id).map(Vec::as_slice).or_else(|| self.token_bytes(id))
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, BoxError> {
        // SentencePiece puts a space at the start of a text. To avoid that space, the text is also encoded after a
        // character that is unlikely to merge with it, and that character's tokens are dropped.
        for before in ["", "\n", "☃"] {
            let ids = self.encode_as_is(&format!("{before}{text}"))?;
            if let Some(ids) = self.suffix_spelling(&ids, text) {
                return Ok(ids.to_vec());
            }
        }
        // No tokens spell the text exactly, because the tokenizer changes it, for instance to lower case.
        self.encode_as_is(text)
    }

    fn is_special(&self, id: u32) -> bool {
        self.special.contains(&id)
    }
}

impl fmt::Debug for TokenizerVocabulary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenizerVocabulary")
            .field("tokens", &self.bytes.len())
            .finish_non_exhaustive()
    }
}

/// Returns a piece as the snapshots of release fbf06a0 spell it, or `None` for a kind of piece that is spelt the same
/// today. Those snapshots leave an added token undecoded, and lack WordPiece's clean-up of spaces.
fn former_spelling(piece: String, is_added: bool, decoder: &DecoderWrapper) -> Option<String> {
    if is_added {
        return Some(piece);
    }
    let DecoderWrapper::WordPiece(word_piece) = decoder else { return None };
    match piece.strip_prefix(&word_piece.prefix) {
        Some(continuation) => Some(continuation.to_owned()),
        None => Some(format!(" {piece}")),
    }
}

/// Returns the bytes that `decoder` makes of one piece in the middle of a text. `alphabet` is the
/// [`byte_level_alphabet`].
///
/// The `tokenizers` crate's own decoding does not serve here, because it would trim the piece as a
/// whole text, and replace the bytes of a partial character.
fn decode(
    piece: Vec<u8>,
    decoder: &DecoderWrapper,
    alphabet: &HashMap<char, u8>,
) -> Result<Vec<u8>, BoxError> {
    let Ok(text) = str::from_utf8(&piece) else {
        // An earlier decoder of a sequence has already made raw bytes of the piece.
        return Ok(piece);
    };
    Ok(match decoder {
        DecoderWrapper::Sequence(sequence) => {
            let mut decoded = piece;
            for decoder in sequence.get_decoders() {
                decoded = decode(decoded, decoder, alphabet)?;
            }
            decoded
        }
        DecoderWrapper::ByteLevel(_) => {
            let bytes: Option<Vec<u8>> =
                text.chars().map(|symbol| alphabet.get(&symbol).copied()).collect();
            bytes.unwrap_or(piece)
        }
        DecoderWrapper::ByteFallback(_) => match fallback_byte(text) {
            Some(byte) => vec![byte],
            None => piece,
        },
        DecoderWrapper::Metaspace(metaspace) => {
            text.replace(metaspace.get_replacement(), " ").into()
        }
        DecoderWrapper::Replace(replace) => replace.decode(vec![text.to_owned()])?.into(),
        DecoderWrapper::BPE(bpe) => text.replace(&bpe.suffix, " ").into(),
        DecoderWrapper::WordPiece(word_piece) => {
            // The empty piece in front keeps WordPiece from treating this one as the start of a text.
            word_piece.decode(vec![String::new(), text.into()])?.into()
        }
        DecoderWrapper::CTC(ctc) => text.replace(&ctc.word_delimiter_token, " ").into(),
        // These two decoders act on a whole text, and leave a piece in its middle unchanged.
        DecoderWrapper::Fuse(_) | DecoderWrapper::Strip(_) => piece,
    })
}

/// Returns the byte that a piece such as `<0x0A>` stands for, or `None` for a piece of any other form.
fn fallback_byte(piece: &str) -> Option<u8> {
    let digits = piece.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16).ok()
}

/// Returns the bytes that `decoder` makes of a piece at the start of a text, or `None` if they cannot be told.
///
/// The piece is decoded with another after it, so that it is not also treated as the end of the text. The other piece's
/// bytes are then taken off again.
fn decode_opening(
    piece: &str,
    decoder: &DecoderWrapper,
    alphabet: &HashMap<char, u8>,
) -> Result<Option<Vec<u8>>, BoxError> {
    const NEXT: &str = "a";
    let text = decoder.decode(vec![piece.into(), NEXT.into()])?;
    let next_bytes = decode(NEXT.into(), decoder, alphabet)?;
    if text.contains(char::REPLACEMENT_CHARACTER) {
        // The decoder replaces a partial character with U+FFFD, which loses the piece's own bytes.
        return Ok(None);
    }
    Ok(text.as_bytes().strip_suffix(next_bytes.as_slice()).map(<[u8]>::to_vec))
}

/// Returns the byte that each character of a byte-level piece stands for.
///
/// A byte that is printable in Latin-1 is written as that character. The other bytes are written, in ascending order,
/// as the characters from U+0100 on.
fn byte_level_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=u8::MAX).partition(|byte| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..));
    let mut alphabet = HashMap::new();
    for byte in printable {
        alphabet.insert(char::from(byte), byte);
    }
    for (symbol, byte) in ('\u{100}'..).zip(others) {
        alphabet.insert(symbol, byte);
    }
    alphabet
}
