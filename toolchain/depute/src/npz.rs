//! NumPy's `.npz` files. Nothing is ever unpickled.

use std::io::{Cursor, Read};

use depute_ir::{Buffer, DType, Storage, Strided, Tensor};

use crate::{Error, Result};

const DTYPES: [(&str, DType); 14] = [
    ("b1", DType::Bool),
    ("u1", DType::U8),
    ("i1", DType::I8),
    ("i2", DType::I16),
    ("i4", DType::I32),
    ("i8", DType::I64),
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("u2", DType::U16),
    ("u4", DType::U32),
    ("u8", DType::U64),
    ("c8", DType::F32),
    ("c16", DType::F64),
];
/// NumPy itself reads no header of more than 10,000 bytes.
const LONGEST_HEADER: usize = 1 << 16;
/// What the arrays of a compressed file may come to, unless the file itself is larger.
const MOST_INFLATED: usize = 1 << 30;

type Failure = Box<dyn std::error::Error>;

pub(crate) fn decode(bytes: &[u8]) -> Result<Vec<(String, Tensor)>> {
    let damaged = |error| Error::Format(format!("not a whole .npz file: {error}"));
    let mut zip = depute_pt2::open_zip(Cursor::new(bytes)).map_err(damaged)?;
    let mut tensors = Vec::new();
    let mut room = bytes.len().max(MOST_INFLATED);
    for index in 0..zip.len() {
        let mut entry = zip.by_index(index).map_err(damaged)?;
        let path = entry.name().map_err(damaged)?.into_owned();
        let name = path.strip_suffix(".npy").ok_or_else(|| {
            Error::Format(format!("not a safetensors file or an .npz file: this zip file holds `{path}`"))
        })?;
        let tensor =
            array(&mut entry, &mut room).map_err(|cause| Error::Format(format!("the array `{name}`: {cause}")))?;
        tensors.push((name.to_owned(), tensor));
    }
    Ok(tensors)
}

fn header(source: &mut impl Read) -> Result<String, Failure> {
    let mut start = [0; 8];
    let mut length = [0; 4];
    source.read_exact(&mut start)?;
    source.read_exact(match &start {
        b"\x93NUMPY\x01\x00" => &mut length[..2],
        b"\x93NUMPY\x02\x00" | b"\x93NUMPY\x03\x00" => &mut length,
        _ => return Err("it is not in a known version of NumPy's format".into()),
    })?;
    let length = Some(u32::from_le_bytes(length) as usize).filter(|length| *length <= LONGEST_HEADER);
    let mut text = vec![0; length.ok_or("its header is too long")?];
    source.read_exact(&mut text)?;
    Ok(String::from_utf8(text)?.replace('"', "'").replace(' ', ""))
}

fn array(source: &mut impl Read, room: &mut usize) -> Result<Tensor, Failure> {
    let header = header(source)?;
    let between = |start, end| header.split_once(start).and_then(|(_, rest)| Some(rest.split_once(end)?.0));
    let described = between("'descr':'", '\'').ok_or("it has no plain dtype")?;
    let known = DTYPES.iter().find(|(code, _)| described.strip_prefix(['<', '>', '|', '=']) == Some(code));
    let (code, dtype) = known.ok_or_else(|| format!("it has the unsupported dtype {described}"))?;
    let sizes = between("'shape':(", ')').ok_or("it has no shape")?.split_terminator(',');
    let mut shape = sizes.map(str::parse).collect::<Result<Vec<usize>, _>>()?;

    let mut axes: Vec<usize> = (0..shape.len()).collect();
    if header.contains("'fortran_order':True") {
        shape.reverse();
        axes.reverse();
    }
    if code.starts_with('c') {
        axes.push(shape.len());
        shape.push(2);
    }
    let layout = Strided::contiguous(&shape).permuted(&axes);
    let length = layout.numel().saturating_mul(dtype.size());
    *room = room
        .checked_sub(length)
        .ok_or("it is larger than both the file and the limit of 1 GiB for compressed arrays")?;
    let mut values = Buffer::zeroed(length)?;
    source.read_exact(&mut values)?;
    // Reaching the end is what checks the checksum.
    if source.read(&mut [0])? != 0 {
        return Err("it is longer than its shape".into());
    }
    if described.starts_with('>') {
        values.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    Ok(Tensor::new(*dtype, layout, Storage::new(values))?.contiguous()?)
}
