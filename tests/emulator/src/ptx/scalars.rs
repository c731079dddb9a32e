//! What a thread does alone: conversions, a little arithmetic, and loads and stores of a word.

use fp8_core::{Format, round_to_bf16, widen_bf16};
use half::f16;

use super::cluster::{in_block, rank_of};
use super::{Operands, Outcome, require, unknown};
use crate::lane::{Lane, Stop};

pub(super) fn execute(lane: &Lane, opcode: &str, o: &Operands) -> Outcome {
    let halves = |low: u16, high: u16| u64::from(high) << 16 | u64::from(low);
    let flushed = |x: f32| if x.is_subnormal() { 0f32.copysign(x) } else { x };
    let encoded = |format: Format| u64::from(format.encode(o.float(1))) << 8 | u64::from(format.encode(o.float(2)));
    let decoded = |format: Format| {
        let half = |shift: u32| f16::from_f32(format.decode((o.word(1) >> shift) as u8)).to_bits();
        halves(half(0), half(8))
    };
    let result = match opcode {
        "cvt.rn.bf16x2.f32" => halves(round_to_bf16(o.float(2)), round_to_bf16(o.float(1))),
        "cvt.rn.f16x2.f32" => halves(f16::from_f32(o.float(2)).to_bits(), f16::from_f32(o.float(1)).to_bits()),
        "cvt.rn.f16.f32" => f16::from_f32(o.float(1)).to_bits().into(),
        "cvt.f32.f16" => f16::from_bits(o.word(1) as u16).to_f32().to_bits().into(),
        "cvt.rn.satfinite.e4m3x2.f32" => encoded(Format::E4M3FN),
        "cvt.rn.satfinite.e5m2x2.f32" => encoded(Format::E5M2),
        "cvt.rn.f16x2.e4m3x2" => decoded(Format::E4M3FN),
        "cvt.rn.f16x2.e5m2x2" => decoded(Format::E5M2),
        "ex2.approx.ftz.f32" => flushed(o.float(1).exp2()).to_bits().into(),
        "rcp.approx.ftz.f32" => flushed(flushed(o.float(1)).recip()).to_bits().into(),
        "rsqrt.approx.ftz.f32" => flushed(o.float(1)).sqrt().recip().to_bits().into(),
        "max.NaN.xorsign.abs.bf16x2" => {
            let half = |shift: u32| larger_magnitude((o.word(1) >> shift) as u16, (o.word(2) >> shift) as u16);
            halves(half(0), half(16))
        }
        "mov.b32" if o.count() == 3 => halves(o.word(1) as u16, o.word(2) as u16),
        "mov.b64" if o.count() == 3 => o.get(2) << 32 | o.get(1),
        "mov.u64 %%globaltimer" => {
            let mut cluster = lane.cluster();
            cluster.clock_was_read = true;
            cluster.nanoseconds
        }
        "exit" => {
            lane.cluster().is_abandoned = true;
            lane.cluster().leave(rank_of(lane.shared_address));
            lane.stop(Stop::Exit);
            unreachable!("a thread that has exited is never resumed");
        }
        "setp.eq.u32" => (o.word(1) == o.word(2)).into(),
        "setp.ne.u32" => (o.word(1) != o.word(2)).into(),
        "selp.u32" => o.get(if o.get(3) != 0 { 1 } else { 2 }),
        "mapa.shared::cluster.u32" => in_block(o.word(1), o.word(2)).into(),
        // SAFETY: the addresses of a statement are live.
        "ld.acquire.gpu.u32" => unsafe { *(o.get(1) as *const u32) }.into(),
        "ld.relaxed.cluster.shared.s32" => {
            lane.stop(Stop::Waiting); // Such a load is for a loop that awaits the other block.
            u32::from_le_bytes(lane.cluster().shared(o.word(1), 4, 4)?.try_into().expect("it has that length")).into()
        }
        "st.relaxed.cluster.shared::cluster.s32" => {
            return lane.cluster().shared(o.word(0), 4, 4).map(|to| to.copy_from_slice(&o.word(1).to_le_bytes()));
        }
        "red.global.add.f32" | "red.global.add.v4.f32" => {
            let count = o.count() - 1;
            require(o.get(0).is_multiple_of(4 * count as u64), "the address is not aligned")?;
            // SAFETY: the addresses of a statement are live.
            let sums = unsafe { std::slice::from_raw_parts_mut(o.get(0) as *mut f32, count) };
            (1..).zip(sums).for_each(|(operand, sum)| *sum += o.float(operand));
            return Ok(());
        }
        _ => return unknown(),
    };
    o.set(0, result);
    Ok(())
}

/// With the product of their signs, unless one is NaN.
fn larger_magnitude(a: u16, b: u16) -> u16 {
    let larger = (a & 0x7FFF).max(b & 0x7FFF);
    if widen_bf16(larger).is_nan() { 0x7FFF } else { larger | (a ^ b) & 0x8000 }
}
