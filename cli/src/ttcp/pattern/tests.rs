use super::*;

fn stream(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    Pattern::new().fill(&mut bytes, true);
    bytes
}

fn verify(bytes: &[u8], read_size: usize) -> Result<(), String> {
    let mut checker = Checker::new();
    let outcome = bytes.chunks(read_size).try_for_each(|read| checker.check(read)).and_then(|()| checker.finish());
    outcome.map_err(|error| error.to_string())
}

#[test]
fn a_whole_stream_passes_however_it_is_read() {
    for length in [1, 2, 4096, PERIOD - 1, PERIOD, PERIOD + 1, 3 * PERIOD] {
        for read_size in [1, 4096, PERIOD, usize::MAX] {
            assert_eq!(verify(&stream(length), read_size), Ok(()), "{length} bytes in reads of {read_size}");
        }
    }
}

#[test]
fn the_stream_does_not_depend_on_the_write_size() {
    let (mut pattern, mut bytes) = (Pattern::new(), vec![0; 600_000]);
    bytes.chunks_mut(1000).enumerate().for_each(|(index, write)| pattern.fill(write, index == 599));
    assert_eq!(bytes, stream(600_000));
}

#[test]
fn a_wrong_byte_is_reported_with_its_offset() {
    for offset in [0, 99, 100, PERIOD - 1, PERIOD] {
        for flipped_bits in [0x01, 0xff] {
            let mut bytes = stream(PERIOD + 200);
            bytes[offset] ^= flipped_bits;
            let error = verify(&bytes, 100).unwrap_err();
            assert!(error.starts_with(&format!("wrong byte at offset {offset}")), "{error}");
        }
    }
}

#[test]
fn a_stream_cut_short_fails() {
    for kept in [0, 1, 4095] {
        assert!(verify(&stream(4096)[..kept], 512).unwrap_err().starts_with("bytes are missing"));
    }
}

#[test]
fn a_lost_or_repeated_lap_of_a_ring_fails() {
    let bytes = stream(5 << 20);
    for ring in (14..=21).map(|bits| 1 << bits) {
        assert!(verify(&[&bytes[..ring], &bytes[2 * ring..]].concat(), 8192).is_err());
        assert!(verify(&[&bytes[..ring], &bytes[..]].concat(), 8192).is_err());
    }
}

#[test]
fn bytes_after_the_end_fail() {
    let mut bytes = stream(101);
    bytes[99] = !bytes[99];
    assert!(verify(&bytes, 100).unwrap_err().contains("after the stream's end"));
}
