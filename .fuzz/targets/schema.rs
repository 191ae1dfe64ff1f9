//! Any `json_schema` is refused, or gives masks under which every whole output is JSON.
//!
//! An input that starts with `{` is the schema's text. A schema is generated from any other.

#![no_main]

mod schemas;
mod speller;

use std::sync::LazyLock;

use libfuzzer_sys::arbitrary::Unstructured;
use sampling_engine::{Sampler, SamplingParams, ToolCall};
use speller::{STOP, Speller, unless_refused};

static SAMPLER: LazyLock<Sampler> = LazyLock::new(|| {
    let speller = Speller::new(&[], &[b"\":", b"\",\"", b"\"}", b"12", b"null", "é".as_bytes()]);
    let builder = Sampler::builder(speller.pieces.len()).vocabulary(speller);
    builder.untrusted_limits().grammar_cache(1).build()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if !speller::mentions_panic(bytes) {
        run(bytes);
    }
});

fn run(bytes: &[u8]) -> Option<()> {
    let schema = match bytes {
        [b'{', ..] => String::from_utf8_lossy(bytes).into_owned(),
        _ => schemas::schema(&mut Unstructured::new(bytes), 4).ok()?.to_string(),
    };
    let checksum = crc32fast::hash(bytes);
    let builder = SamplingParams::builder().seed(u64::from(checksum)).stop_token_ids([STOP]);
    let builder = builder.json_schema(&*schema).closed_objects(checksum.is_multiple_of(4));
    let params = unless_refused(builder.build())?;
    let mut sequence = unless_refused(SAMPLER.sequence(&params, &[STOP]))?;
    unless_refused(sequence.wait_for_grammar())?;
    speller::walk(&SAMPLER, &mut sequence, 24);

    // A schema's `x-guidance` can set separators that are not JSON's.
    if sequence.output().last() == Some(&STOP) && !schema.contains("x-guidance") {
        // A call's check is borrowed because it takes numbers of any size.
        let mut call = ToolCall::default();
        call.arguments = sequence.text().into_owned();
        assert!(call.is_whole(), "{:?} from {schema}", call.arguments);
    }
    Some(())
}
