//! Writes the header of a GGUF file, so that tensors can follow one row at a time.
//!
//! candle's writer wants every tensor in memory at once, which a small board cannot afford.

use std::io::{self, Write};

pub const MAGIC: &[u8] = b"GGUF";
const VERSION: u32 = 3;
const ALIGNMENT: u64 = 32;

/// A metadata value, of the types that a conversion needs.
pub enum Field {
    Count(u32),
    Number(f32),
    Flag(bool),
    Text(String),
    Texts(Vec<String>),
    Codes(Vec<i32>),
}

/// The shape of a tensor. Vectors are stored as F32 and matrices as F16, as llama.cpp expects.
#[derive(Clone, Copy)]
pub enum Shape {
    Vector(u64),
    Matrix { rows: u64, columns: u64 },
}

impl Shape {
    pub fn bytes(self) -> u64 {
        match self {
            Self::Vector(length) => length * 4,
            Self::Matrix { rows, columns } => rows * columns * 2,
        }
    }
}

/// Writes all that comes before the tensors. Each of them must then follow in order, ended by [`pad`].
pub fn write_header(
    out: &mut impl Write,
    fields: &[(String, Field)],
    tensors: &[(&str, Shape)],
) -> io::Result<()> {
    let mut header = [MAGIC, &VERSION.to_le_bytes()].concat();
    header.extend([tensors.len(), fields.len()].iter().flat_map(|&count| (count as u64).to_le_bytes()));
    for (key, field) in fields {
        put_text(&mut header, key);
        put_field(&mut header, field);
    }
    let mut offset = 0_u64;
    for (name, shape) in tensors {
        let (dimensions, ggml_type) = match *shape {
            Shape::Vector(length) => (vec![length], llama_cpp_sys_2::GGML_TYPE_F32),
            Shape::Matrix { rows, columns } => (vec![columns, rows], llama_cpp_sys_2::GGML_TYPE_F16),
        };
        put_text(&mut header, name);
        header.extend((dimensions.len() as u32).to_le_bytes());
        header.extend(dimensions.iter().flat_map(|dimension| dimension.to_le_bytes()));
        header.extend(ggml_type.to_le_bytes());
        header.extend(offset.to_le_bytes());
        offset += shape.bytes().next_multiple_of(ALIGNMENT);
    }
    out.write_all(&header)?;
    pad(out, header.len() as u64)
}

/// Fills a section of `written` bytes up to the format's alignment.
pub fn pad(out: &mut impl Write, written: u64) -> io::Result<()> {
    out.write_all(&vec![0; (written.next_multiple_of(ALIGNMENT) - written) as usize])
}

fn put_field(out: &mut Vec<u8>, field: &Field) {
    use llama_cpp_sys_2::{
        GGUF_TYPE_ARRAY, GGUF_TYPE_BOOL, GGUF_TYPE_FLOAT32, GGUF_TYPE_INT32, GGUF_TYPE_STRING,
        GGUF_TYPE_UINT32,
    };
    let mut tagged = |tag: u32, bytes: &[u8]| out.extend(tag.to_le_bytes().iter().chain(bytes));
    let array = |item: u32, length: usize| [&item.to_le_bytes()[..], &(length as u64).to_le_bytes()].concat();
    match field {
        Field::Count(count) => tagged(GGUF_TYPE_UINT32, &count.to_le_bytes()),
        Field::Number(number) => tagged(GGUF_TYPE_FLOAT32, &number.to_le_bytes()),
        Field::Flag(flag) => tagged(GGUF_TYPE_BOOL, &[u8::from(*flag)]),
        Field::Text(text) => {
            tagged(GGUF_TYPE_STRING, &[]);
            put_text(out, text);
        }
        Field::Texts(texts) => {
            tagged(GGUF_TYPE_ARRAY, &array(GGUF_TYPE_STRING, texts.len()));
            texts.iter().for_each(|text| put_text(out, text));
        }
        Field::Codes(codes) => {
            tagged(GGUF_TYPE_ARRAY, &array(GGUF_TYPE_INT32, codes.len()));
            out.extend(codes.iter().flat_map(|code| code.to_le_bytes()));
        }
    }
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}
