#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| lazuli_fuzz::predict(input));
