//! A result set: how one is built, and how it goes on the wire.

use std::ops::Range;
use std::time::Duration;

use bytes::BytesMut;
use pgwire::api::Type;
use pgwire::messages::Message;
use pgwire::messages::data::{FieldDescription, RowDescription};

use crate::wire::frontend::Format;
use crate::wire::{backend, put_frame};

pub struct Table {
    columns: Vec<Column>,
    len: usize,
}

struct Column {
    name: String,
    kind: Type,
    values: Vec<Option<Value>>,
}

pub enum Value {
    Text(String),
    Bool(bool),
    Int4(i32),
    Int8(i64),
    Float8(f64),
    Numeric(u64),
}

/// Makes one row of each item.
pub struct Builder<'a, R> {
    items: &'a [R],
    columns: Vec<Column>,
}

impl Table {
    pub fn of<R>(items: &[R]) -> Builder<'_, R> {
        Builder { items, columns: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn width(&self) -> usize {
        self.columns.len()
    }

    pub fn put_description(&self, out: &mut Vec<u8>, formats: &[Format]) {
        let fields = self.columns.iter().enumerate().map(|(index, Column { name, kind, .. })| {
            let size = match *kind {
                Type::BOOL => 1,
                Type::INT4 => 4,
                Type::INT8 | Type::FLOAT8 => 8,
                _ => -1,
            };
            FieldDescription::new(name.clone(), 0, 0, kind.oid(), size, -1, is_binary(formats, index).into())
        });
        let mut message = BytesMut::new();
        RowDescription::new(fields.collect()).encode(&mut message).expect("a few short names fit in a message");
        out.extend_from_slice(&message);
    }

    pub fn put_rows(&self, out: &mut Vec<u8>, rows: Range<usize>, formats: &[Format]) {
        for row in rows {
            let encode = |(index, column): (usize, &Column)| {
                column.values[row].as_ref().map(if is_binary(formats, index) { Value::binary } else { Value::text })
            };
            let values: Vec<_> = self.columns.iter().enumerate().map(encode).collect();
            let values: Vec<_> = values.iter().map(Option::as_deref).collect();
            put_frame(out, backend::DATA_ROW, |body| backend::put_values(body, &values));
        }
    }
}

impl<'a, R> Builder<'a, R> {
    /// The column's type follows from what `read` returns: see the implementations of [`Cell`].
    pub fn column<C: Cell>(mut self, name: impl Into<String>, read: impl Fn(&'a R) -> C) -> Self {
        let values = self.items.iter().map(|item| read(item).value()).collect();
        self.columns.push(Column { name: name.into(), kind: C::KIND, values });
        self
    }

    /// Columns of PgBouncer's that count something which pgpin does not have.
    pub fn zeros(self, names: &[&str]) -> Self {
        names.iter().fold(self, |table, &name| table.column(name, |_| 0))
    }

    pub fn done(self) -> Table {
        Table { columns: self.columns, len: self.items.len() }
    }
}

/// As in a Bind: no format means text, and a single one is for all columns.
fn is_binary(formats: &[Format], column: usize) -> bool {
    matches!(formats.get(column).or(formats.first()), Some(Format::Binary))
}

impl Value {
    fn text(&self) -> Vec<u8> {
        match self {
            Self::Text(text) => text.clone(),
            Self::Bool(truth) => if *truth { "t" } else { "f" }.to_owned(),
            Self::Int4(number) => number.to_string(),
            Self::Int8(number) => number.to_string(),
            Self::Float8(number) => number.to_string(),
            Self::Numeric(number) => number.to_string(),
        }
        .into_bytes()
    }

    fn binary(&self) -> Vec<u8> {
        match self {
            Self::Text(_) => self.text(),
            Self::Bool(truth) => vec![u8::from(*truth)],
            Self::Int4(number) => number.to_be_bytes().into(),
            Self::Int8(number) => number.to_be_bytes().into(),
            Self::Float8(number) => number.to_be_bytes().into(),
            // As numeric_send: the count of base-10,000 digits, the weight of the first, the sign, the scale, the digits.
            Self::Numeric(number) => {
                let weight = number.checked_ilog(10_000).unwrap_or(0);
                let digits = (0..=weight).rev().map(|place| (number / 10_000_u64.pow(place) % 10_000) as u16);
                [weight as u16 + 1, weight as u16, 0, 0].into_iter().chain(digits).flat_map(u16::to_be_bytes).collect()
            }
        }
    }
}

/// A Rust value that has a type in SQL.
pub trait Cell {
    const KIND: Type;

    fn value(self) -> Option<Value>;
}

macro_rules! cells {
    ($($rust:ty => $kind:ident, $convert:expr;)*) => {$(
        impl Cell for $rust {
            const KIND: Type = Type::$kind;

            fn value(self) -> Option<Value> {
                let convert: fn($rust) -> Option<Value> = $convert;
                convert(self)
            }
        }
    )*};
}

cells! {
    &str => TEXT, |text| Some(Value::Text(text.to_owned()));
    String => TEXT, |text| Some(Value::Text(text));
    bool => BOOL, |truth| Some(Value::Bool(truth));
    i32 => INT4, |number| Some(Value::Int4(number));
    usize => INT4, |number| number.try_into().ok().map(Value::Int4);
    i64 => INT8, |number| Some(Value::Int8(number));
    f64 => FLOAT8, |number| Some(Value::Float8(number));
    u64 => NUMERIC, |number| Some(Value::Numeric(number));
    Duration => FLOAT8, |time| Some(Value::Float8(time.as_millis() as f64 / 1000.0));
}

impl<C: Cell> Cell for Option<C> {
    const KIND: Type = C::KIND;

    fn value(self) -> Option<Value> {
        self?.value()
    }
}
