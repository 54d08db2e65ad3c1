//! A method's table of values.

use hashbrown::HashMap;

use crate::schema::*;

/// A position in the table.
pub type Value = i32;

#[derive(Default)]
pub struct Values {
    all: Vec<KernelTypes>,
    /// What never changes is there once.
    shared: HashMap<Literal, Value>,
}

#[derive(PartialEq, Eq, Hash)]
enum Literal {
    Null,
    Bool(bool),
    Int(i64),
    Double(u64),
    IntList(Vec<Value>),
}

impl Values {
    pub fn add(&mut self, value: KernelTypes) -> Value {
        self.all.push(value);
        self.all.len() as Value - 1
    }

    fn share(&mut self, literal: Literal, value: KernelTypes) -> Value {
        *self.shared.entry(literal).or_insert_with(|| {
            self.all.push(value);
            self.all.len() as Value - 1
        })
    }

    pub fn null(&mut self) -> Value {
        self.share(Literal::Null, KernelTypes::Null(Null {}))
    }

    pub fn bool(&mut self, bool_val: bool) -> Value {
        self.share(Literal::Bool(bool_val), KernelTypes::Bool(Bool { bool_val }))
    }

    pub fn int(&mut self, int_val: i64) -> Value {
        self.share(Literal::Int(int_val), KernelTypes::Int(Int { int_val }))
    }

    pub fn double(&mut self, double_val: f64) -> Value {
        self.share(Literal::Double(double_val.to_bits()), KernelTypes::Double(Double { double_val }))
    }

    /// A list holds the positions of its integers, and reads them at each use.
    pub fn int_list(&mut self, integers: Vec<Value>) -> Value {
        let items = integers.iter().copied().map(i64::from).collect();
        self.share(Literal::IntList(integers), KernelTypes::IntList(IntList { items }))
    }

    /// One that an instruction sets to a number of any type.
    pub fn variable(&mut self) -> Value {
        self.add(KernelTypes::Int(Int { int_val: 0 }))
    }

    /// The tensors in a list.
    pub fn members(&self, list: Value) -> &[Value] {
        match &self.all[list as usize] {
            KernelTypes::TensorList(TensorList { items }) => items,
            KernelTypes::OptionalTensorList(OptionalTensorList { items }) => items,
            _ => &[],
        }
    }

    pub fn tensor(&mut self, value: Value) -> Option<&mut Tensor> {
        if let KernelTypes::Tensor(tensor) = &mut self.all[value as usize] { Some(tensor) } else { None }
    }

    pub fn finish(self) -> Vec<EValue> {
        self.all.into_iter().map(|val| EValue { val }).collect()
    }
}
