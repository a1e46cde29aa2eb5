//! Streams. The model treats each frame as a message that is read from the front.

use bellwire_core::Error;
use bellwire_core::proto::Fill;

use crate::buffer::Buffer;
use crate::model::{Kind, Message, Model, Operation, Role};
use crate::net::EndId;
use crate::world::{Call, World};

impl Operation {
    /// Takes what fits of a frame, and returns whether that was all of it.
    fn read_from(&mut self, frame: &mut Message) -> bool {
        let len = frame.bytes.0.len().min(self.buffer.len() - self.read.len());
        self.read.extend(frame.bytes.0.split_off(..len).unwrap());
        frame.bytes.0.is_empty()
    }

    fn is_satisfied(&self, fill: Option<Fill>) -> bool {
        self.read.len() == self.buffer.len() || (fill == Some(Fill::Some) && !self.read.is_empty())
    }
}

impl Model {
    pub(crate) fn on_bytes_sent(&mut self, end: EndId, len: usize) {
        let unsent = &mut self.channels.get_mut(&end).unwrap().unsent;
        let origin = *unsent.front().expect("bytes from nowhere");
        let send = &mut self.messages[origin];
        assert_eq!(send.kind, Kind::Stream, "a stream's bytes overtook a message");
        let bytes = &send.bytes.0[send.fate.moved..][..len];
        send.fate.moved += len;
        send.fate.has_left = send.fate.moved == send.len;
        unsent.pop_front_if(|_| send.fate.has_left);
        self.launch(Message::new(origin, Kind::Stream, end ^ 1, bytes));
    }

    /// Returns the frame, if some of it must be stored.
    pub(crate) fn on_bytes(&mut self, node: usize, index: usize) -> Option<usize> {
        let (frame, ledger) = (&mut self.messages[index], &mut self.ledgers[node]);
        let channel = self.channels.get_mut(&frame.to)?;
        while let Some(id) = channel.reads.front() {
            let operation = ledger.operations.get_mut(id).unwrap();
            let Role::Reading(end, fill) = operation.role else { unreachable!() };
            let is_all = operation.read_from(frame);
            if operation.is_satisfied(fill) {
                operation.role = Role::Read(end, Ok(()));
                channel.reads.pop_front();
            }
            (!is_all).then_some(())?;
        }
        (frame.len, channel.is_readable) = (frame.bytes.0.len(), true);
        ledger.bytes.push(index);
        Some(index)
    }

    fn next_bytes(&self, node: usize, end: EndId) -> Option<usize> {
        self.ledgers[node].bytes.iter().copied().find(|&index| self.messages[index].to == end)
    }
}

impl World {
    /// Starts a stream receive, or a probe.
    pub(crate) fn read(&mut self, node: usize, end: EndId) {
        let fill = self.rng.choice([Some(Fill::Some), Some(Fill::Some), Some(Fill::All), None]);
        let (fill, len) = (fill.unwrap(), self.some_len() << self.rng.u8(..2));
        let buffer = self.in_some_layout(Buffer::blank(fill.map_or(0, |_| len)), false);
        let (peer, cause) = (self.model.channel(end).id.unwrap(), self.model.channel(end).cause);
        let (worker, has_bytes) = (&mut self.nodes[node].worker, self.model.next_bytes(node, end));
        assert_eq!(worker.has_stream_bytes(peer), has_bytes.is_some());
        let result = match fill {
            // SAFETY: buffers last as long as the world.
            Some(fill) => worker.recv_stream(peer, unsafe { buffer.to_recv() }, fill),
            None => worker.start_stream_probe(peer),
        };
        self.model.ledgers[node].has_missed |= fill.is_none() && has_bytes.is_none();
        let id = match result {
            Ok(id) => id,
            Err(error) => {
                let was_refused = self.follow(node, Call::default()).was_refused;
                if !(was_refused && error == Error::OutOfMemory) {
                    assert_eq!(has_bytes, None, "{error}, yet bytes wait");
                    self.model.check_cause(end, error);
                }
                return;
            }
        };
        self.enter(node, id, Role::Reading(end, fill), buffer);
        let model = &mut self.model;
        while let Some(index) = model.next_bytes(node, end)
            && let ledger = &mut model.ledgers[node]
            && ledger.operations.get_mut(&id).unwrap().read_from(&mut model.messages[index])
        {
            ledger.forget(index);
        }
        let operation = model.ledgers[node].operations.get_mut(&id).unwrap();
        match cause {
            _ if fill.map_or(has_bytes.is_some(), |_| operation.is_satisfied(fill)) => {
                operation.role = Role::Read(end, Ok(()));
            }
            Some(cause) => operation.role = Role::Read(end, Err(cause)),
            None => model.channel(end).reads.push_back(id),
        }
        self.follow(node, Call::default());
    }

    /// Asks for readable endpoints until there is none.
    pub(crate) fn ask_readable(&mut self, node: usize) {
        let worker = &mut self.nodes[node].worker;
        let mut reported: Vec<_> = std::iter::from_fn(|| worker.next_readable()).collect();
        self.follow(node, Call::default());
        self.model.ledgers[node].has_missed = true;
        for end in self.model.ledgers[node].ends.clone() {
            let has_bytes = self.model.next_bytes(node, end).is_some();
            let channel = self.model.channel(end);
            let is_due = std::mem::take(&mut channel.is_readable) && has_bytes;
            match reported.iter().position(|&peer| Some(peer) == channel.id) {
                Some(place) if is_due => {
                    reported.swap_remove(place);
                    self.count("readable");
                }
                _ => assert!(!is_due || channel.cause.is_some(), "new bytes were not reported"),
            }
        }
        assert_eq!(reported, [], "reported with nothing new");
    }
}
