//! Text from tokens as they arrive.

use anyhow::{Error, Result};
use tokenizers::Tokenizer;

/// Decodes a growing output, holding back a character until all of its bytes have come.
#[derive(Default)]
pub struct TextStream {
    pending_ids: Vec<u32>,
    pending_prefix: String,
    pending_index: usize,
    text: String,
}

impl TextStream {
    /// The text so far.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Adds a token.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> Result<()> {
        let (ids, prefix, index) =
            (&mut self.pending_ids, &mut self.pending_prefix, &mut self.pending_index);
        let piece =
            tokenizers::step_decode_stream(tokenizer, vec![token], true, ids, prefix, index);
        self.text.extend(piece.map_err(Error::from_boxed)?);
        Ok(())
    }

    /// Adds whatever was held back.
    pub fn finish(&mut self, tokenizer: &Tokenizer) -> Result<()> {
        let pending = tokenizer
            .decode(&std::mem::take(&mut self.pending_ids), true)
            .map_err(Error::from_boxed)?;
        self.text.extend(pending.strip_prefix(&std::mem::take(&mut self.pending_prefix)));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tokenizers::decoders::byte_fallback::ByteFallback;
    use tokenizers::models::bpe::{BPE, Vocab};

    use super::*;

    #[test]
    fn a_character_split_over_tokens_comes_whole() {
        let vocab: Vocab =
            ["a", "<0xC3>", "<0xA9>"].map(String::from).into_iter().zip(0..).collect();
        let mut tokenizer =
            Tokenizer::new(BPE::builder().vocab_and_merges(vocab, vec![]).build().unwrap());
        tokenizer.with_decoder(Some(ByteFallback::new()));

        let mut stream = TextStream::default();
        for (token, text) in [(0, "a"), (1, "a"), (2, "aé"), (0, "aéa"), (1, "aéa")] {
            stream.push(&tokenizer, token).unwrap();
            assert_eq!(stream.text(), text);
        }
        stream.finish(&tokenizer).unwrap();
        assert_eq!(stream.text(), "aéa\u{fffd}");
    }
}
