//! The vocabulary of a `tokenizer.json`.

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
    special: HashSet<u32>,
    /// The bytes at the start of a text, for the tokens that are spelt differently there.
    openings: HashMap<u32, Vec<u8>>,
    /// Never read here: holding it keeps the list where old snapshots look for it.
    _respelt: Arc<Respelt>,
}

/// A tokenizer that cannot be read.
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
    /// The file cannot be read, it is not a tokenizer, or it has an id of 2²⁴ or more.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, TokenizerError> {
        let unreadable =
            |error| TokenizerError(format!("{}: {error}", path.as_ref().display()).into());
        Self::from_json(std::fs::read(&path).map_err(unreadable)?)
    }

    /// Reads the contents of a `tokenizer.json`, as `Tokenizer::to_string` also gives them.
    ///
    /// # Errors
    ///
    /// They are not a tokenizer, or it has an id of 2²⁴ or more.
    pub fn from_json(json: impl AsRef<[u8]>) -> Result<Self, TokenizerError> {
        Tokenizer::from_bytes(json).and_then(Self::new).map_err(TokenizerError)
    }

    fn new(mut tokenizer: Tokenizer) -> Result<Self, BoxError> {
        // Some files keep the truncation and padding that they were trained with.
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
            bytes.resize(bytes.len().max(id as usize + 1), None);
            let Some(decoder) = tokenizer.get_decoder() else {
                bytes[id as usize] = Some(piece.into());
                continue;
            };
            let own = decode(piece.clone().into(), decoder, &alphabet)?;
            if !matches!(decoder, DecoderWrapper::ByteLevel(_))
                && let Some(opening) = decode_opening(&piece, decoder, &alphabet)?
                && opening != own
            {
                openings.insert(id, opening);
            }
            // Release fbf06a0 left added tokens as they are, and did not clean up after WordPiece.
            if added.contains_key(&id) {
                respelt.add(id, piece.into_bytes(), &own);
            } else if let DecoderWrapper::WordPiece(word_piece) = decoder {
                let former = piece
                    .strip_prefix(&word_piece.prefix)
                    .map_or_else(|| format!(" {piece}"), str::to_owned);
                respelt.add(id, former.into_bytes(), &own);
            }
            bytes[id as usize] = Some(own);
        }
        let special = added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id).collect();
        Ok(Self { tokenizer, bytes, special, openings, _respelt: respelt.publish() })
    }

    fn encode_as_is(&self, text: &str) -> Result<Vec<u32>, BoxError> {
        Ok(self.tokenizer.encode(text, false)?.get_ids().to_vec())
    }

    /// The end of `ids` whose bytes are exactly `text`, if there is one.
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
        // SentencePiece puts a space at the start of a text, so try with something before it too.
        for before in ["", "\n", "☃"] {
            let ids = self.encode_as_is(&format!("{before}{text}"))?;
            if let Some(ids) = self.suffix_spelling(&ids, text) {
                return Ok(ids.to_vec());
            }
        }
        // The tokenizer changes the text, for instance to lower case.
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

/// What `decoder` makes of one piece in the middle of a text. The library's own decoding would
/// trim it as a whole text, and replace the bytes of a partial character.
fn decode(
    piece: Vec<u8>,
    decoder: &DecoderWrapper,
    alphabet: &HashMap<char, u8>,
) -> Result<Vec<u8>, BoxError> {
    let Ok(text) = str::from_utf8(&piece) else {
        return Ok(piece);
    };
    Ok(match decoder {
        DecoderWrapper::Sequence(sequence) => {
            let mut decoders = sequence.get_decoders().iter();
            decoders.try_fold(piece, |piece, decoder| decode(piece, decoder, alphabet))?
        }
        DecoderWrapper::ByteLevel(_) => {
            let bytes: Option<Vec<u8>> =
                text.chars().map(|symbol| alphabet.get(&symbol).copied()).collect();
            bytes.unwrap_or(piece)
        }
        DecoderWrapper::ByteFallback(_) => {
            let digits = text.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
            digits
                .and_then(|digits| u8::from_str_radix(digits, 16).ok())
                .map_or(piece, |byte| vec![byte])
        }
        DecoderWrapper::Metaspace(metaspace) => {
            text.replace(metaspace.get_replacement(), " ").into()
        }
        DecoderWrapper::Replace(replace) => replace.decode(vec![text.to_owned()])?.into(),
        DecoderWrapper::BPE(bpe) => text.replace(&bpe.suffix, " ").into(),
        DecoderWrapper::WordPiece(word_piece) => {
            word_piece.decode(vec![String::new(), text.into()])?.into()
        }
        DecoderWrapper::CTC(ctc) => text.replace(&ctc.word_delimiter_token, " ").into(),
        // These act on the whole text.
        DecoderWrapper::Fuse(_) | DecoderWrapper::Strip(_) => piece,
    })
}

/// What `decoder` makes of a piece at the start of a text. Another piece follows it, so that it is not also the end.
fn decode_opening(
    piece: &str,
    decoder: &DecoderWrapper,
    alphabet: &HashMap<char, u8>,
) -> Result<Option<Vec<u8>>, BoxError> {
    const NEXT: &str = "a";
    let text = decoder.decode(vec![piece.into(), NEXT.into()])?;
    let opening = text.as_bytes().strip_suffix(&decode(NEXT.into(), decoder, alphabet)?[..]);
    Ok(opening.filter(|_| !text.contains(char::REPLACEMENT_CHARACTER)).map(<[u8]>::to_vec))
}

/// Byte-level pieces write printable bytes as themselves, and the others as U+0100 onwards.
fn byte_level_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=u8::MAX).partition(|byte| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..));
    let printable = printable.into_iter().map(|byte| (char::from(byte), byte));
    printable.chain(('\u{100}'..).zip(others)).collect()
}
