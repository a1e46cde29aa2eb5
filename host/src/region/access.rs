//! What a region allows, and how its atomics run.

use crate::{Cause, Path, Rights};

/// How peers may use a region. [`Rights`] alone convert to one.
///
/// ```
/// use bellwire::{Access, Path, Rights};
///
/// let by_the_owner = Access::new(Rights::READ | Rights::ATOMIC).atomics([Path::Progress]);
/// let region = bellwire::Context::new()?.allocate(4096, by_the_owner)?;
/// assert_eq!(region.atomic_path(), Path::Progress);
/// # Ok::<(), bellwire::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    pub(super) rights: Rights,
    atomics: Vec<Path>,
}

impl Access {
    /// These rights, and atomics by the first of the CPU, the NIC and the owner's progress.
    pub fn new(rights: Rights) -> Self {
        Self { rights, atomics: vec![Path::Cpu, Path::Nic, Path::Progress] }
    }

    /// Has atomics take the first of these paths that the region has. Only allocated memory has
    /// [`Path::Cpu`], only memory that an adapter has registered has [`Path::Nic`], and all memory has
    /// [`Path::Progress`]. With none, opening the region fails with [`Cause::Unsupported`].
    #[must_use]
    pub fn atomics(self, priority: impl IntoIterator<Item = Path>) -> Self {
        Self { atomics: priority.into_iter().collect(), ..self }
    }

    pub(super) fn choose_atomics(&self, can_be_mapped: bool) -> Result<Path, Cause> {
        let is_there =
            |&path: &Path| path == Path::Progress || (path == Path::Cpu && can_be_mapped);
        self.atomics.iter().copied().find(is_there).ok_or(Cause::Unsupported)
    }
}

impl From<Rights> for Access {
    fn from(rights: Rights) -> Self {
        Self::new(rights)
    }
}
