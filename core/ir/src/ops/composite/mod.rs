//! Ops that are defined by an expansion into other ops.

mod activation;
mod arithmetic;
mod attention;
mod backward;
mod calculus;
mod convolution;
mod creation;
mod detection;
mod distance;
mod einsum;
mod indexing;
mod join;
mod linear;
mod linear_algebra;
mod loss;
mod moments;
mod normalization;
mod padding;
mod pooling;
mod quantize;
mod recurrent;
mod reduction;
mod resample;
mod shape;
mod special;
mod spectral;
mod statistics;
mod unique;

use super::expansion::Expansion;
use super::table::Table;
use super::term::Term;

/// The call being expanded.
type CompositeCall<'c> = &'c Expansion<'c>;

pub(super) fn register(table: &mut Table) {
    activation::register(table);
    arithmetic::register(table);
    attention::register(table);
    backward::register(table);
    calculus::register(table);
    convolution::register(table);
    detection::register(table);
    creation::register(table);
    distance::register(table);
    einsum::register(table);
    indexing::register(table);
    join::register(table);
    linear::register(table);
    linear_algebra::register(table);
    loss::register(table);
    normalization::register(table);
    padding::register(table);
    pooling::register(table);
    quantize::register(table);
    recurrent::register(table);
    reduction::register(table);
    resample::register(table);
    shape::register(table);
    spectral::register(table);
    special::register(table);
    statistics::register(table);
    unique::register(table);
}

impl Table {
    /// Ops that share one definition.
    fn composites(&mut self, schemas: &[&str], expand: for<'c> fn(CompositeCall<'c>) -> Term<'c>) {
        for schema in schemas {
            self.composite(schema, expand);
        }
    }

    /// Ops that PyTorch computes in one kernel, so that on 16-bit floats only their result is rounded.
    fn rounding_once(&mut self, schemas: &[&str], expand: for<'c> fn(CompositeCall<'c>) -> Term<'c>) {
        for schema in schemas {
            self.composite(schema, move |c| c.rounding_once(expand));
        }
    }

    /// Ops that share one definition and give a tuple.
    fn composites_many(&mut self, schemas: &[&str], expand: for<'c> fn(CompositeCall<'c>) -> Vec<Term<'c>>) {
        for schema in schemas {
            self.composite_many(schema, expand);
        }
    }

    /// An op that is another under a different name, or with only some of its arguments.
    fn synonym(&mut self, schema: &str, op: &'static str) {
        if schema.ends_with("[]") || schema.contains("-> (") {
            self.composite_many(schema, move |c| c.forward(op, Vec::new()));
        } else {
            self.composite(schema, move |c| c.forward(op, Vec::new())[0]);
        }
    }
}
