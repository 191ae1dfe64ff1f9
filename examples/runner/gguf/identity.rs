//! Making a model give its hidden states, by giving it the identity matrix as its LM head.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use candle_core::quantized::GgmlDType;
use candle_core::quantized::gguf_file::{Content, TensorInfo};

use super::names;

/// A file that is read as if it had more bytes after its end. The file itself is not changed.
pub struct Extended {
    file: File,
    file_len: u64,
    tail: Vec<u8>,
}

/// Lists the identity matrix in `content` as its `output.weight`, and has `reader` give that matrix's bytes.
pub fn replace_head(content: &mut Content, reader: &mut Extended, width: usize) {
    reader.tail = vec![0; width * width * size_of::<f32>()];
    for one in reader.tail.as_chunks_mut().0.iter_mut().step_by(width + 1) {
        *one = 1f32.to_le_bytes();
    }
    let offset = reader.file_len - content.tensor_data_offset;
    let identity = TensorInfo { ggml_dtype: GgmlDType::F32, shape: (width, width).into(), offset };
    content.tensor_infos.insert(names::OUTPUT.to_owned(), identity);
}

impl Extended {
    pub(super) fn new(file: File) -> io::Result<Self> {
        Ok(Self { file_len: file.metadata()?.len(), file, tail: Vec::new() })
    }
}

impl Read for Extended {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // A file's position can be past its end, so it serves as the position in the tail too.
        let Some(start) = self.file.stream_position()?.checked_sub(self.file_len) else {
            return self.file.read(buffer);
        };
        let count = self.tail.get(start as usize..).unwrap_or_default().read(buffer)?;
        self.file.seek_relative(count as i64)?;
        Ok(count)
    }
}

impl Seek for Extended {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(match to {
            SeekFrom::End(offset) => SeekFrom::End(offset + self.tail.len() as i64),
            _ => to,
        })
    }
}
