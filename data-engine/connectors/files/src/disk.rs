use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

/// Writes a new file durably.
pub fn write_synced(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    let written = write_direct(&mut file, bytes)?;
    file.write_all(&bytes[written..])?;
    file.sync_all()
}

/// Writes whole chunks past the page cache, where the file system allows it, and returns how many bytes that
/// was. Filling the cache costs more CPU than the write itself, and dice never reads these files again.
#[cfg(target_os = "linux")]
fn write_direct(file: &mut File, bytes: &[u8]) -> io::Result<usize> {
    use rustix::fs::{OFlags, fcntl_setfl};
    const CHUNK: usize = 2 << 20;
    const ALIGNMENT: usize = 4096;

    if bytes.len() < CHUNK || fcntl_setfl(&file, OFlags::DIRECT).is_err() {
        return Ok(0);
    }
    let mut memory = vec![0; CHUNK + ALIGNMENT];
    let start = memory.as_ptr().align_offset(ALIGNMENT);
    let (aligned, mut written) = (&mut memory[start..start + CHUNK], 0);
    while let Some(chunk) = bytes.get(written..written + CHUNK) {
        aligned.copy_from_slice(chunk);
        // The ordinary write takes over, and reports any error that is not about alignment.
        let Ok(count @ 1..) = file.write(aligned) else { break };
        written += count;
    }
    fcntl_setfl(&file, OFlags::empty())?;
    Ok(written)
}

#[cfg(not(target_os = "linux"))]
fn write_direct(_file: &mut File, _bytes: &[u8]) -> io::Result<usize> {
    Ok(0)
}
