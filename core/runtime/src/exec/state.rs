//! A session's state, which its methods share.
//!
//! Each piece lies in the frame of the method that used it last, and moves when another needs it. Within one memory
//! that is a swap of buffers, so nothing is copied.

use std::sync::Arc;

use depute_ir::{Buffer, Tensor, TensorRef};
use hashbrown::HashMap;

use super::connection::{Connection, DeviceBuffer};
use super::fork::WritingState;
use super::frame::Frame;
use super::step::Resources;
use crate::plan::{GraphPlan, Location};
use crate::{Error, Result};

/// The pieces of state of all a module's methods.
#[derive(Default)]
pub(crate) struct StateTable {
    pub pieces: Vec<Piece>,
    /// For each method, the piece in each of its frame's first buffers.
    of_method: Vec<Vec<usize>>,
}

pub(crate) struct Piece {
    pub name: String,
    /// Contiguous.
    initial: Tensor,
    first_holder: Holder,
}

/// Where a piece is.
#[derive(Clone, Copy)]
struct Holder {
    method: usize,
    buffer: usize,
    location: Location,
}

impl StateTable {
    pub fn new(plans: &[Arc<GraphPlan>]) -> Result<StateTable> {
        let mut table = StateTable::default();
        let mut of_earlier_methods: HashMap<String, usize> = HashMap::new();
        for (method, plan) in plans.iter().enumerate() {
            let mut pieces = Vec::new();
            for (buffer, state) in plan.state.iter().enumerate() {
                let name = &state.weight.name;
                // It is taken out, so that no two buffers of one frame stand for it.
                let piece = of_earlier_methods.remove(name).unwrap_or(table.pieces.len());
                if piece == table.pieces.len() {
                    let first_holder = Holder { method, buffer, location: state.location };
                    let initial = state.weight.tensor.contiguous()?;
                    table.pieces.push(Piece { name: name.clone(), initial, first_holder });
                } else if table.pieces[piece].initial.tensor_type() != state.weight.tensor.tensor_type() {
                    return Err(Error::Damaged(format!("its methods disagree on the type of `{name}`")));
                }
                pieces.push(piece);
            }
            of_earlier_methods.extend(pieces.iter().map(|piece| (table.pieces[*piece].name.clone(), *piece)));
            table.of_method.push(pieces);
        }
        Ok(table)
    }

    /// The piece that each of `values` is for, if they all fit.
    pub fn match_values<'v>(&self, values: &[(&str, TensorRef<'v>)]) -> Result<Vec<(usize, &'v [u8])>> {
        let positions: HashMap<&str, usize> = self.pieces.iter().map(|piece| piece.name.as_str()).zip(0..).collect();
        let mut matched = Vec::new();
        for (name, value) in values {
            let Some(&position) = positions.get(name) else {
                return Err(Error::Input(format!("the model has no state `{name}`{}", self.hint())));
            };
            let known = self.pieces[position].initial.as_ref()?;
            if (value.dtype, value.shape, value.bytes.len()) != (known.dtype, known.shape, known.bytes.len()) {
                return Err(Error::Input(format!(
                    "the state `{name}` is {}{:?}, not {}{:?}",
                    known.dtype, known.shape, value.dtype, value.shape
                )));
            }
            matched.push((position, value.bytes));
        }
        Ok(matched)
    }

    fn hint(&self) -> String {
        match &self.pieces[..] {
            [] => ", nor any other".to_owned(),
            [lone] => format!("; it has `{}`", lone.name),
            [first, rest @ ..] => format!("; it has `{}` and {} more", first.name, rest.len()),
        }
    }
}

/// The frame of each method, with the state that they share.
pub(crate) struct Frames {
    pub of_method: Vec<Frame>,
    table: Arc<StateTable>,
    /// One for each piece.
    holders: Vec<Holder>,
}

impl Frames {
    /// The state has no values until it is [reset](Self::reset).
    pub fn new(plans: &[Arc<GraphPlan>], table: Arc<StateTable>) -> Frames {
        let holders = table.pieces.iter().map(|piece| piece.first_holder).collect();
        Frames { of_method: plans.iter().cloned().map(Frame::new).collect(), table, holders }
    }

    fn on_host(&mut self, holder: Holder) -> &mut Buffer {
        &mut self.of_method[holder.method].memory.buffers[holder.buffer]
    }

    fn on_device(&mut self, holder: Holder) -> &mut DeviceBuffer {
        &mut self.of_method[holder.method].memory.device_buffers[holder.buffer]
    }

    pub fn reset(&mut self, connections: &mut [Connection]) -> Result<()> {
        let _writing = WritingState::begin();
        let table = self.table.clone();
        for (position, piece) in table.pieces.iter().enumerate() {
            self.store(self.holders[position], piece.initial.as_ref()?.bytes, connections)?;
        }
        Ok(())
    }

    fn store(&mut self, holder: Holder, bytes: &[u8], connections: &mut [Connection]) -> Result<()> {
        match holder.location {
            Some(device) => {
                connections[device].reserve(self.on_device(holder), bytes.len())?;
                connections[device].upload(bytes, self.on_device(holder).address)
            }
            None => {
                self.on_host(holder).reserve(bytes.len())?;
                self.on_host(holder).copy_from_slice(bytes);
                Ok(())
            }
        }
    }

    /// Leaves the value of a piece in its holder's buffer on the host.
    fn fetch(&mut self, piece: usize, connections: &mut [Connection]) -> Result<()> {
        let holder = self.holders[piece];
        let Some(device) = holder.location else { return Ok(()) };
        let length = self.table.pieces[piece].initial.as_ref()?.bytes.len();
        let address = self.on_device(holder).address;
        self.on_host(holder).reserve(length)?;
        connections[device].download(address, self.on_host(holder))
    }

    pub fn read(&mut self, connections: &mut [Connection]) -> Result<Vec<(&str, TensorRef<'_>)>> {
        (0..self.holders.len()).try_for_each(|piece| self.fetch(piece, connections))?;
        let values = self.table.pieces.iter().zip(&self.holders).map(|(piece, holder)| {
            let bytes = &self.of_method[holder.method].memory.buffers[holder.buffer];
            (piece.name.as_str(), TensorRef { dtype: piece.initial.dtype(), shape: piece.initial.shape(), bytes })
        });
        Ok(values.collect())
    }

    /// Gives some pieces new bytes: all of them, or none if a device fails.
    pub fn write(&mut self, values: &[(usize, &[u8])], connections: &mut [Connection]) -> Result<()> {
        let mut uploads = Vec::new();
        let outcome = values.iter().try_for_each(|&(piece, bytes)| {
            let holder = self.holders[piece];
            let Some(device) = holder.location else { return Ok(()) };
            let mut fresh = DeviceBuffer::default();
            connections[device].reserve(&mut fresh, bytes.len())?;
            uploads.push((holder, device, fresh));
            connections[device].upload(bytes, fresh.address)?;
            connections[device].wait_for_copies()
        });
        let _writing = WritingState::begin();
        for (holder, device, mut spare) in uploads {
            if outcome.is_ok() {
                std::mem::swap(self.on_device(holder), &mut spare);
            }
            connections[device].release(spare);
        }
        outcome?;
        for &(piece, bytes) in values {
            if self.holders[piece].location.is_none() {
                self.store(self.holders[piece], bytes, connections)?;
            }
        }
        Ok(())
    }

    /// Moves the state that a method uses into its frame. A piece that fails to move stays where it was.
    pub fn lend_to(&mut self, method: usize, connections: &mut [Connection]) -> Result<()> {
        for buffer in 0..self.table.of_method[method].len() {
            let piece = self.table.of_method[method][buffer];
            if self.holders[piece].method != method {
                let location = self.of_method[method].plan.state[buffer].location;
                self.hand_over(piece, Holder { method, buffer, location }, connections)?;
            }
        }
        Ok(())
    }

    fn hand_over(&mut self, piece: usize, to: Holder, connections: &mut [Connection]) -> Result<()> {
        let _writing = WritingState::begin();
        let from = self.holders[piece];
        if from.location.is_some() && from.location == to.location {
            let value = std::mem::take(self.on_device(from));
            *self.on_device(from) = std::mem::replace(self.on_device(to), value);
        } else {
            self.fetch(piece, connections)?;
            let value = std::mem::take(self.on_host(from));
            if let Some(device) = to.location {
                let outcome = self.store(to, &value, connections).and_then(|()| connections[device].wait_for_copies());
                *self.on_host(from) = value;
                outcome?;
            } else {
                *self.on_host(from) = std::mem::replace(self.on_host(to), value);
            }
        }
        self.holders[piece] = to;
        Ok(())
    }

    /// Takes the state of the frames of a call that a fork cut off.
    pub fn take_state_from(&mut self, abandoned: &mut Frames, resources: &mut Resources) -> Result<()> {
        if abandoned.holders.iter().any(|holder| holder.location.is_some()) {
            return Err(Error::Input("the process was forked in a call whose state is on a device".into()));
        }
        self.holders.copy_from_slice(&abandoned.holders);
        let mut pairs = self.of_method.iter_mut().zip(&mut abandoned.of_method);
        pairs.try_for_each(|(frame, abandoned)| frame.take_state_from(abandoned, resources))
    }
}
