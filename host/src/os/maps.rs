//! What kind of memory lies at an address.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::ioctl::{Opcode, opcode};

/// The argument of `PROCMAP_QUERY`.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    flags: u64,
    address: u64,
    start: u64,
    end: u64,
    rights: u64,
    page_bytes: u64,
    offset: u64,
    inode: u64,
    /// The file's device, and where to put its name and build ID.
    rest: [u64; 4],
}

const QUERY: Opcode = opcode::read_write::<Query>(b'f', 17);

/// One of the kernel's mappings.
#[derive(Debug, PartialEq, Eq)]
struct Area {
    range: Range<usize>,
    /// Shared anonymous memory is a file too.
    is_file: bool,
}

/// The whole of the mappings under `pages`, if they are all private and anonymous and leave no gap.
pub(crate) fn private_mappings(pages: Range<usize>) -> Option<Range<usize>> {
    let maps = File::open("/proc/self/maps").ok()?;
    // Before Linux 6.11 there is only the text, which takes time for each mapping at a lower address.
    let mut listed = None;
    let mut area_at = |address| match query(&maps, address) {
        Err(error) if error.raw_os_error() != Some(libc::ENOENT) => {
            listed.get_or_insert_with(|| list(&maps)).find(|area: &Area| address < area.range.end)
        }
        answer => answer.ok(),
    };
    let mut whole = pages.start..pages.start;
    while whole.end < pages.end {
        let area = area_at(whole.end).filter(|it| !it.is_file && it.range.contains(&whole.end))?;
        whole = whole.start.min(area.range.start)..area.range.end;
    }
    Some(whole)
}

fn query(maps: &File, address: usize) -> io::Result<Area> {
    let size = size_of::<Query>() as u64;
    let mut query = Query { size, address: address as u64, ..Query::default() };
    // SAFETY: the kernel writes only `size` bytes of `query`, which asks for no name.
    if unsafe { libc::ioctl(maps.as_raw_fd(), QUERY as _, &raw mut query) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // The first System V segment has inode 0, but it has a device.
    let is_file = query.inode != 0 || query.rest[0] != 0;
    Ok(Area { range: query.start as usize..query.end as usize, is_file })
}

/// Reads lines of the form `start-end rights offset device inode name`.
fn list(maps: &File) -> impl Iterator<Item = Area> {
    BufReader::new(maps).split(b'\n').map_while(|line| {
        let line = line.ok()?;
        let mut fields = line.split(|byte| b"- ".contains(byte));
        let mut address = || usize::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok();
        let range = address()?..address()?;
        let device = line.split(|&byte| byte == b' ').nth(3)?;
        Some(Area { range, is_file: device != b"00:00" })
    })
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    #[test]
    fn the_text_tells_files_from_anonymous_memory() {
        let (heap, code) = (Box::new(0), super::private_mappings as *const ());
        for (address, is_file) in [((&raw const *heap).addr(), false), (code.addr(), true)] {
            let maps = File::open("/proc/self/maps").unwrap();
            let area = super::list(&maps).find(|area| area.range.contains(&address)).unwrap();
            assert_eq!(area.is_file, is_file);
            assert_eq!(super::private_mappings(address..address + 1).is_none(), is_file);
        }
    }
}
