//! Which blocks wait in vain depends on timing, so it must change no bit.

use fp8_core::DType;
use fp8_core::abi::{Outputs, RmsNorm};
use fp8_emulator::Chip;

/// Strips with the same values, whose blocks run in different orders.
fn strips_agree<C: Chip>() -> fp8_host::Result<bool> {
    let ([strips, width], device) = ([6, 640], crate::open::<C>());
    let (stream, matrix) = (device.stream(), || device.tensor(DType::BF16, &[strips * 128, width]));
    let (x, y) = (matrix()?, matrix()?);
    let (weight, rstd) = (device.tensor(DType::BF16, &[width])?, device.tensor(DType::F32, &[strips * 128])?);
    let strip: Vec<f32> = (0..128 * width).map(|index| (index as f32).sin()).collect();
    stream.upload_f32(&x, &strip.repeat(strips))?;
    stream.upload_f32(&weight, &strip[..width])?;
    stream.run(RmsNorm::new(&x, &weight, &rstd).outputs(Outputs::plain(&y)))?;
    let rstd = stream.download::<f32>(&rstd)?;
    Ok(rstd.chunks(128).all(|own| own == &rstd[..128]))
}

#[test]
#[ignore = "needs Clang"]
fn a_norm_has_the_same_bits_whichever_block_makes_a_share() {
    chip!(Sound, Sm(90), ALIGNED);
    chip!(RoundingOtherwise, Sm(90), ALIGNED, "turn % 8), share)" => "turn % 8), share ^ 8)");
    assert!(strips_agree::<Sound>().unwrap() && !strips_agree::<RoundingOtherwise>().unwrap());
}
