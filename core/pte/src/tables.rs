//! Declares FlatBuffers tables as plain structs, to write them. Every default must be zero.
//!
//! ```
//! depute_pte::tables! {
//!     table Point { x: f32, tags: Vec<u8> }
//!     union Shape { 2 Dot(Point) }
//! }
//! let bytes = depute_pte::tables::finish(&Point { x: 1.0, tags: vec![7] }, "PT01");
//! assert_eq!(&bytes[4..8], b"PT01");
//! assert_eq!(declarations(), "table Point x:float tags:[ubyte]\nunion Shape 2:Dot:Point\n");
//! ```

use flatbuffers::{FlatBufferBuilder, UnionWIPOffset, WIPOffset, field_index_to_field_offset};

type Offset = WIPOffset<UnionWIPOffset>;

/// A buffer that is being built, with the fields of the tables that are still open.
#[derive(Default)]
pub struct Writer {
    builder: FlatBufferBuilder<'static>,
    slots: Vec<Slot>,
}

#[derive(Clone, Copy)]
enum Slot {
    Long(u64),
    Word(u32),
    Short(u16),
    Byte(u8),
    Pointer(Offset),
    Absent,
}

/// What a table can hold.
pub trait Field {
    /// Its type as a schema spells it.
    fn declared() -> String;
    /// Adds it to the open table.
    fn add(&self, writer: &mut Writer);
}

/// A struct that [`tables!`](crate::tables!) has declared.
pub trait Table {
    /// Its name in the schema.
    const NAME: &str;
    /// Adds each of its fields in order.
    fn add_fields(&self, writer: &mut Writer);
}

/// The whole buffer, with `identifier` in its second four bytes.
pub fn finish(root: &impl Table, identifier: &str) -> Vec<u8> {
    let mut writer = Writer::default();
    let root = writer.table(root);
    writer.builder.finish(root, Some(identifier));
    writer.builder.finished_data().to_vec()
}

impl Writer {
    fn table(&mut self, table: &impl Table) -> Offset {
        let first = self.slots.len();
        table.add_fields(self);
        let start = self.builder.start_table();
        for (slot, position) in self.slots.drain(first..).zip(0..) {
            let field = field_index_to_field_offset(position);
            match slot {
                Slot::Long(bits) => self.builder.push_slot(field, bits, 0),
                Slot::Word(bits) => self.builder.push_slot(field, bits, 0),
                Slot::Short(bits) => self.builder.push_slot(field, bits, 0),
                Slot::Byte(bits) => self.builder.push_slot(field, bits, 0),
                Slot::Pointer(offset) => self.builder.push_slot_always(field, offset),
                Slot::Absent => {}
            }
        }
        self.builder.end_table(start).as_union_value()
    }

    fn point_to<T>(&mut self, offset: WIPOffset<T>) {
        self.slots.push(Slot::Pointer(offset.as_union_value()));
    }
}

macro_rules! scalars {
    ($($type:ty: $name:literal, |$value:ident| $slot:expr;)*) => {$(
        impl Field for $type {
            fn declared() -> String {
                $name.into()
            }

            fn add(&self, writer: &mut Writer) {
                let $value = *self;
                writer.slots.push($slot);
            }
        }

        impl Field for Vec<$type> {
            fn declared() -> String {
                format!("[{}]", $name)
            }

            fn add(&self, writer: &mut Writer) {
                let vector = writer.builder.create_vector(self);
                writer.point_to(vector);
            }
        }
    )*};
}

scalars! {
    bool: "bool", |value| Slot::Byte(value.into());
    u8: "ubyte", |value| Slot::Byte(value);
    i8: "byte", |value| Slot::Byte(value as u8);
    i16: "short", |value| Slot::Short(value as u16);
    u32: "uint", |value| Slot::Word(value);
    i32: "int", |value| Slot::Word(value as u32);
    u64: "ulong", |value| Slot::Long(value);
    i64: "long", |value| Slot::Long(value as u64);
    f32: "float", |value| Slot::Word(value.to_bits());
    f64: "double", |value| Slot::Long(value.to_bits());
}

/// A field that is never written, and only keeps the later ones in their places.
impl Field for () {
    fn declared() -> String {
        "unused".into()
    }

    fn add(&self, writer: &mut Writer) {
        writer.slots.push(Slot::Absent);
    }
}

/// A vector that must be there, and that holds nothing.
impl Field for [(); 0] {
    fn declared() -> String {
        "unused".into()
    }

    fn add(&self, writer: &mut Writer) {
        Vec::<u32>::new().add(writer);
    }
}

impl Field for String {
    fn declared() -> String {
        "string".into()
    }

    fn add(&self, writer: &mut Writer) {
        let text = writer.builder.create_string(self);
        writer.point_to(text);
    }
}

impl<T: Table> Field for T {
    fn declared() -> String {
        T::NAME.into()
    }

    fn add(&self, writer: &mut Writer) {
        let table = writer.table(self);
        writer.point_to(table);
    }
}

impl<T: Table> Field for Option<T> {
    fn declared() -> String {
        T::NAME.into()
    }

    fn add(&self, writer: &mut Writer) {
        match self {
            Some(table) => table.add(writer),
            None => ().add(writer),
        }
    }
}

impl<T: Table> Field for Vec<T> {
    fn declared() -> String {
        format!("[{}]", T::NAME)
    }

    fn add(&self, writer: &mut Writer) {
        let tables: Vec<Offset> = self.iter().map(|table| writer.table(table)).collect();
        let vector = writer.builder.create_vector(&tables);
        writer.point_to(vector);
    }
}

/// Declares `table`s, each with its fields from the first on, and then `union`s, with the numbers of their members.
///
/// It also defines `declarations()`, which lists them all in lines that a test can compare with the schema.
#[macro_export]
macro_rules! tables {
    (
        $(table $table:ident { $($field:ident: $type:ty),* $(,)? })*
        $(union $union:ident { $($number:literal $member:ident($held:ty)),* $(,)? })*
    ) => {
        $(
            #[derive(Clone)]
            pub(crate) struct $table { $(pub $field: $type),* }

            impl $crate::tables::Table for $table {
                const NAME: &str = stringify!($table);

                fn add_fields(&self, _writer: &mut $crate::tables::Writer) {
                    $($crate::tables::Field::add(&self.$field, _writer);)*
                }
            }
        )*
        $(
            #[derive(Clone)]
            #[allow(clippy::enum_variant_names, reason = "the names are the schema's")]
            pub(crate) enum $union { $($member($held)),* }

            impl $crate::tables::Field for $union {
                fn declared() -> String {
                    stringify!($union).into()
                }

                fn add(&self, writer: &mut $crate::tables::Writer) {
                    match self {
                        $($union::$member(table) => {
                            <u8 as $crate::tables::Field>::add(&$number, writer);
                            $crate::tables::Field::add(table, writer);
                        })*
                    }
                }
            }
        )*

        /// Each table and union on a line.
        pub fn declarations() -> String {
            let mut text = String::new();
            $(
                text += concat!("table ", stringify!($table));
                $(text += &format!(" {}:{}", stringify!($field), <$type as $crate::tables::Field>::declared());)*
                text += "\n";
            )*
            $(
                text += concat!("union ", stringify!($union));
                $(text += concat!(" ", $number, ":", stringify!($member), ":", stringify!($held));)*
                text += "\n";
            )*
            text
        }
    };
}
