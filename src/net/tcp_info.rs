//! What the kernel knows about a TCP peer's silence.

use std::os::fd::BorrowedFd;
use std::time::Duration;

#[cfg(target_os = "linux")]
pub(super) fn unanswered_for(fd: BorrowedFd) -> Option<Duration> {
    let info = read(fd)?;
    // One probe may simply be in flight. An answer resets the count, even if the window stays shut.
    let unanswered = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
    unanswered.then(|| Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into()))
}

#[cfg(not(target_os = "linux"))]
pub(super) fn unanswered_for(_: BorrowedFd) -> Option<Duration> {
    None
}

#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "neither socket2 nor nix wraps TCP_INFO")]
fn read(fd: BorrowedFd) -> Option<libc::tcp_info> {
    use std::os::fd::AsRawFd;

    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: `tcp_info` is plain integers, so any bytes are a value, and the kernel writes at most `len` of them.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let result =
            libc::getsockopt(fd.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len);
        (result == 0).then_some(info)
    }
}
