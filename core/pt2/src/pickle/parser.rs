//! From a pickle's opcodes to a table of values. A call is written down, never made.
//!
//! Values refer to each other by position, and an opcode adds at most one. So time and memory are linear in the
//! pickle's length however it nests, shares or loops, and nothing here recurses. `pickletools` describes the opcodes.

use std::ops::Index;

use hashbrown::HashMap;

use super::globals::Global;
use crate::Result;
use crate::error::{damaged, unsupported};

/// Real ones are about 1 KiB. This bounds the values, the stack and the memo too.
const LONGEST_PICKLE: usize = 1 << 16;

/// A position in a [`Pickle`]'s table.
#[derive(Clone, Copy)]
pub(super) struct ValueId(usize);

pub(super) enum Value<'p> {
    Int(i64),
    Text(&'p str),
    Global(Global),
    Tuple(Vec<ValueId>),
    /// Keys and values in turn.
    Dict(Vec<ValueId>),
    Call {
        function: Global,
        arguments: ValueId,
    },
    /// A reference to bytes outside the pickle, with the tuple that describes them.
    Persistent(ValueId),
    /// Something that no tensor's values depend on: `None`, a bool, a float, a list or an object with settings.
    Ignored,
}

pub(super) struct Pickle<'p> {
    values: Vec<Value<'p>>,
    pub root: ValueId,
}

impl<'p> Index<ValueId> for Pickle<'p> {
    type Output = Value<'p>;

    fn index(&self, id: ValueId) -> &Value<'p> {
        &self.values[id.0]
    }
}

/// What Python writes for a weight in protocols 2 to 5.
mod opcode {
    pub const MARK: u8 = b'(';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const STOP: u8 = b'.';
    pub const BINFLOAT: u8 = b'G';
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const NONE: u8 = b'N';
    pub const BINPERSID: u8 = b'Q';
    pub const REDUCE: u8 = b'R';
    pub const BINUNICODE: u8 = b'X';
    pub const EMPTY_LIST: u8 = b']';
    pub const APPEND: u8 = b'a';
    pub const BUILD: u8 = b'b';
    pub const GLOBAL: u8 = b'c';
    pub const APPENDS: u8 = b'e';
    pub const BINGET: u8 = b'h';
    pub const LONG_BINGET: u8 = b'j';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const SETITEM: u8 = b's';
    pub const TUPLE: u8 = b't';
    pub const SETITEMS: u8 = b'u';
    pub const EMPTY_DICT: u8 = b'}';
    pub const PROTO: u8 = 0x80;
    pub const NEWOBJ: u8 = 0x81;
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE2: u8 = 0x86;
    pub const TUPLE3: u8 = 0x87;
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const LONG1: u8 = 0x8a;
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const MEMOIZE: u8 = 0x94;
    pub const FRAME: u8 = 0x95;
}

pub(super) fn check_length(length: usize) -> Result<()> {
    if length > LONGEST_PICKLE {
        return Err(unsupported!("its pickle has {length} bytes, and the limit is 64 KiB"));
    }
    Ok(())
}

pub(super) fn parse(bytes: &[u8]) -> Result<Pickle<'_>> {
    let mut parser = Parser { rest: bytes, ..Parser::default() };
    loop {
        let [code] = parser.array()?;
        if code == opcode::STOP {
            let root = parser.pop()?;
            return Ok(Pickle { values: parser.values, root });
        }
        parser.apply(code)?;
    }
}

#[derive(Default)]
struct Parser<'p> {
    rest: &'p [u8],
    values: Vec<Value<'p>>,
    stack: Vec<ValueId>,
    /// The stack's height at each open mark.
    marks: Vec<usize>,
    memo: HashMap<usize, ValueId>,
}

fn cut_short() -> crate::Error {
    damaged!("its pickle is cut short")
}

fn underflow() -> crate::Error {
    damaged!("its pickle takes a value that is not there")
}

fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| damaged!("its pickle holds text that is not UTF-8"))
}

impl<'p> Parser<'p> {
    fn apply(&mut self, code: u8) -> Result<()> {
        use opcode::*;
        match code {
            PROTO => _ = self.take(1)?,
            FRAME => _ = self.take(8)?,
            MARK => self.marks.push(self.stack.len()),
            BINPUT | LONG_BINPUT | MEMOIZE => {
                let key = match code {
                    BINPUT => self.unsigned::<1>()?,
                    LONG_BINPUT => self.unsigned::<4>()?,
                    _ => self.memo.len(),
                };
                self.memo.insert(key, self.top()?);
            }
            BINGET | LONG_BINGET => {
                let key = if code == BINGET { self.unsigned::<1>()? } else { self.unsigned::<4>()? };
                self.stack.push(*self.memo.get(&key).ok_or_else(underflow)?);
            }
            SETITEM | SETITEMS => {
                let items = if code == SETITEM { self.pop_last(2)? } else { self.pop_to_mark()? };
                let target = self.top()?;
                match &mut self.values[target.0] {
                    Value::Dict(entries) if items.len().is_multiple_of(2) => entries.extend(items),
                    _ => return Err(damaged!("its pickle sets an item of something that is no dictionary")),
                }
            }
            APPEND | APPENDS | BUILD => {
                drop(if code == APPENDS { self.pop_to_mark()? } else { self.pop_last(1)? });
                // Python would change the target, so it must be one that does not matter.
                if !matches!(self.values[self.top()?.0], Value::Ignored) {
                    return Err(unsupported!("its pickle changes a value that is neither a list nor a setting"));
                }
            }
            _ => {
                let value = self.new_value(code)?;
                self.stack.push(ValueId(self.values.len()));
                self.values.push(value);
            }
        }
        Ok(())
    }

    fn new_value(&mut self, code: u8) -> Result<Value<'p>> {
        use opcode::*;
        Ok(match code {
            NONE | NEWTRUE | NEWFALSE | EMPTY_LIST => Value::Ignored,
            BINFLOAT => self.take(8).map(|_| Value::Ignored)?,
            BININT1 => Value::Int(u8::from_le_bytes(self.array()?).into()),
            BININT2 => Value::Int(u16::from_le_bytes(self.array()?).into()),
            BININT => Value::Int(i32::from_le_bytes(self.array()?).into()),
            LONG1 => Value::Int(self.long()?),
            SHORT_BINUNICODE => Value::Text(utf8(self.counted::<1>()?)?),
            BINUNICODE => Value::Text(utf8(self.counted::<4>()?)?),
            EMPTY_DICT => Value::Dict(Vec::new()),
            EMPTY_TUPLE => Value::Tuple(Vec::new()),
            TUPLE1 => Value::Tuple(self.pop_last(1)?),
            TUPLE2 => Value::Tuple(self.pop_last(2)?),
            TUPLE3 => Value::Tuple(self.pop_last(3)?),
            TUPLE => Value::Tuple(self.pop_to_mark()?),
            BINPERSID => Value::Persistent(self.pop()?),
            REDUCE | NEWOBJ => self.call()?,
            GLOBAL => {
                let module = self.line()?;
                let name = self.line()?;
                Value::Global(Global::named(module, name)?)
            }
            STACK_GLOBAL => {
                let name = self.pop_text()?;
                let module = self.pop_text()?;
                Value::Global(Global::named(module, name)?)
            }
            _ => return Err(unsupported!("its pickle has the opcode {code:#04x}, which no quantized weight needs")),
        })
    }

    fn call(&mut self) -> Result<Value<'p>> {
        let arguments = self.pop()?;
        let function = self.pop()?;
        match self.values[function.0] {
            Value::Global(Global::Setting) => Ok(Value::Ignored),
            Value::Global(function) => Ok(Value::Call { function, arguments }),
            _ => Err(damaged!("its pickle calls something that is no function")),
        }
    }

    fn take(&mut self, count: usize) -> Result<&'p [u8]> {
        self.rest.split_off(..count).ok_or_else(cut_short)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N)?.try_into().map_err(|_| cut_short())
    }

    /// A little-endian number of `N` bytes.
    fn unsigned<const N: usize>(&mut self) -> Result<usize> {
        Ok(self.array::<N>()?.iter().rfold(0, |number, byte| number << 8 | usize::from(*byte)))
    }

    /// Bytes that follow their count, which takes `N` bytes.
    fn counted<const N: usize>(&mut self) -> Result<&'p [u8]> {
        let count = self.unsigned::<N>()?;
        self.take(count)
    }

    /// A number in two's complement, of any length.
    fn long(&mut self) -> Result<i64> {
        let bytes = self.counted::<1>()?;
        if bytes.len() > size_of::<i64>() {
            return Err(unsupported!("its pickle holds an integer of more than 64 bits"));
        }
        let sign = if bytes.last().is_some_and(|byte| *byte >= 0x80) { -1 } else { 0 };
        Ok(bytes.iter().rfold(sign, |number, byte| number << 8 | i64::from(*byte)))
    }

    fn line(&mut self) -> Result<&'p str> {
        let length = self.rest.iter().position(|byte| *byte == b'\n').ok_or_else(cut_short)?;
        utf8(&self.take(length + 1)?[..length])
    }

    fn top(&self) -> Result<ValueId> {
        self.stack.last().copied().ok_or_else(underflow)
    }

    fn pop(&mut self) -> Result<ValueId> {
        self.stack.pop().ok_or_else(underflow)
    }

    fn pop_text(&mut self) -> Result<&'p str> {
        let id = self.pop()?;
        if let Value::Text(text) = self.values[id.0] { Ok(text) } else { Err(damaged!("its pickle lacks a name")) }
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<ValueId>> {
        let height = self.stack.len().checked_sub(count).ok_or_else(underflow)?;
        Ok(self.stack.split_off(height))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<ValueId>> {
        let height = self.marks.pop().filter(|height| *height <= self.stack.len()).ok_or_else(underflow)?;
        Ok(self.stack.split_off(height))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn int(bytes: &[u8]) -> i64 {
        let pickle = parse(bytes).unwrap();
        let Value::Int(value) = pickle[pickle.root] else { panic!("no integer") };
        value
    }

    /// The bytes are those of Python's `pickle.dumps(number, 2)`.
    #[test]
    fn integers_of_every_width_are_read() {
        assert_eq!(int(b"\x80\x02K\xff."), 255);
        assert_eq!(int(b"\x80\x02M\xff\xff."), 65535);
        assert_eq!(int(b"\x80\x02J\xfe\xff\xff\xff."), -2);
        assert_eq!(int(b"\x80\x02\x8a\x05\x00\x00\x00\x80\x00."), 1 << 31);
        assert_eq!(int(b"\x80\x02\x8a\x06\x00\x00\x00\x00\x00\xff."), -1 << 40);
    }
}
