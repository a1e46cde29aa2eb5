//! The provider that tells what the others do.

use std::fmt;
use std::io::{self, Write};

use super::{Beneath, Event, Provider, Schedule, Shape, Task};

/// Wraps every collective, and writes a line on standard error for each start and each event.
pub(super) struct Trace;

/// One write, so that the lines of ranks that share a terminal stay whole.
fn tell(group: &Shape<'_>, what: fmt::Arguments<'_>) {
    // Nobody can be told that there is nobody to tell.
    let _ = io::stderr().write_all(format!("bellwire: {group:?}: {what}\n").as_bytes());
}

impl Provider for Trace {
    fn name(&self) -> &'static str {
        "trace"
    }

    fn version(&self) -> u32 {
        1
    }

    fn priority(&self, _: &Shape<'_>) -> Option<i32> {
        Some(1000)
    }

    fn plan(&self, task: &Task<'_>, schedule: &mut Schedule<'_>, beneath: Beneath<'_>) {
        let before = schedule.steps();
        beneath.plan(task, schedule);
        schedule.report_end();
        let (kind, steps) = (task.kind, schedule.steps().saturating_sub(before));
        let (input, output) = (task.input.len(), task.output.len());
        tell(
            &task.group,
            format_args!(
                "{kind:?} starts: {input} bytes in, {output} out, {steps} steps from {beneath:?}"
            ),
        );
    }

    fn notify(&self, group: &Shape<'_>, event: Event) {
        match event {
            Event::Ended(kind, Ok(())) => tell(group, format_args!("{kind:?} ends")),
            Event::Ended(kind, Err(failure)) => {
                tell(group, format_args!("{kind:?} ends: {failure}"))
            }
            Event::Failed(failure) => tell(group, format_args!("{failure}")),
            event => tell(group, format_args!("{event:?}")),
        }
    }
}
