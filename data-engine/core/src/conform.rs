//! Gives rows the columns and types that their table has come to have.

use arrow_array::{ArrayRef, RecordBatch, new_null_array};

use crate::{Cells, ColumnBuilder, LogicalType, Result, Schema, Unfit, Value, Values};

/// Columns are matched by name. One that `from` lacks is NULL, and one that `to` lacks is left out.
pub fn conform(from: &Schema, to: &Schema, batch: RecordBatch) -> Result<RecordBatch> {
    let arrow = to.arrow();
    let column = |(i, column): (usize, &crate::Column)| -> Result<ArrayRef> {
        let in_place = from.columns.get(i).filter(|old| old.name == column.name).and(Some(i));
        let Some(at) = in_place.or_else(|| from.position(&column.name)) else {
            return Ok(new_null_array(arrow.field(i).data_type(), batch.num_rows()));
        };
        if from.columns[at].logical == column.logical {
            return Ok(batch.column(at).clone());
        }
        let (cells, mut builder) =
            (Cells::new(&from.columns[at].logical, batch.column(at)), ColumnBuilder::new(&column.logical));
        for row in 0..batch.num_rows() {
            push(&mut builder, cells.get(row))
                .map_err(|unfit| unfit.error(column).at(from.describe_row(&batch, row)))?;
        }
        builder.finish(arrow.field(i).data_type())
    };
    let arrays = to.columns.iter().enumerate().map(column).collect::<Result<_>>()?;
    Ok(RecordBatch::try_new(arrow, arrays)?)
}

fn push(builder: &mut ColumnBuilder, value: Value) -> Result<(), Unfit> {
    match (value, &mut builder.values) {
        (Value::Null, _) => builder.push_null(),
        // Its shortest text is that of another double.
        (Value::Float32(number), Values::F64(values)) => values.push(number.into()),
        (Value::List(cells, range), Values::List { offsets, elements }) => {
            range.into_iter().try_for_each(|i| push(elements, cells.get(i)))?;
            offsets.push(elements.rows() as i32);
        }
        (value, _) => builder.push_text(&value.to_string())?,
    }
    Ok(())
}

/// A column with one value, given as its text, in every row.
pub fn constant(logical: &LogicalType, text: &str, rows: usize) -> Result<ArrayRef> {
    let (column, mut builder) = (crate::Column::new("", logical.clone()), ColumnBuilder::new(logical));
    builder.push_text(text).map_err(|unfit| unfit.error(&column))?;
    let one = builder.finish(crate::schema::arrow_field("", logical).data_type())?;
    Ok(arrow_select::take::take(&one, &arrow_array::UInt8Array::from_value(0, rows), None)?)
}
