//! The stand-alone quantiser.

use tilehone_core::{Place, QuantizeArgs, QuantizeSpec, Result};

use crate::convert;
use crate::engine::Engine;
use crate::pool::{ELEMENT_WORK, Pool, rows_per_job};

pub fn quantize(pool: &Pool, engine: &dyn Engine, spec: &QuantizeSpec, args: QuantizeArgs<'_>) -> Result<()> {
    spec.check(&args, Place::Host)?;
    let QuantizeSpec { scheme, dtype, rows, columns } = *spec;
    if rows == 0 || columns == 0 {
        return Ok(());
    }
    // A band is the rows that share their scales.
    let band = QuantizeSpec { rows: scheme.group.0, ..*spec };
    let (x_bytes, code_bytes, scale_bytes) =
        (band.rows * columns * dtype.bytes(), band.code_bytes(), band.scale_bytes());
    let batch = rows_per_job(band.rows * columns);
    let x = args.x.host::<u8>("x")?.chunks(batch * x_bytes);
    let codes = args.codes.host::<u8>("codes")?.chunks_mut(batch * code_bytes);
    let scales = args.scales.host::<u8>("scales")?.chunks_mut(batch * scale_bytes);
    pool.run(rows * columns * ELEMENT_WORK, x.zip(codes).zip(scales), |((x, codes), scales)| {
        let mut values = Vec::new();
        for ((x, codes), scales) in
            x.chunks(x_bytes).zip(codes.chunks_mut(code_bytes)).zip(scales.chunks_mut(scale_bytes))
        {
            values.resize(x.len() / dtype.bytes(), 0.0);
            convert::widen(dtype, x, &mut values);
            engine.quantize(scheme, &values, columns, codes, scales);
        }
    });
    Ok(())
}
