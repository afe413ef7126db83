//! Reads one rank's file. Nothing in it is trusted, and whatever comes before a fault is kept.

use super::job::{Event, Failure, Kind, MAX_TIME, Member, NOBODY, Names, Range, Rank, State};
use ccl_core::trace::format::{self, Device, Header, MAGIC, MAX_RECORD, Record, SHAPES, VERSION};
use std::collections::HashMap;
use std::io::{self, Read};
use std::{fs::File, path::Path};

const PIECE_BYTES: u64 = 1 << 20;

fn bounded(time: impl TryInto<i64>) -> Option<i64> {
    time.try_into().ok().filter(|time| (-MAX_TIME..MAX_TIME).contains(time))
}

struct Reader<'a> {
    rank: Rank,
    names: &'a mut Names,
    time: i64,
    /// The member, and the event that a call of this shape begins as.
    shapes: [Option<(usize, Event)>; SHAPES],
    /// For each member, its collectives that have begun and not ended.
    running: Vec<Vec<usize>>,
    open_ranges: HashMap<u64, usize>,
}

fn event(kind: u16, bytes: u64, peer: u32) -> Event {
    Event { start: 0, end: 0, waited: 0, bytes, number: 0, peer, away: 0.0, kind, state: State::Unfinished }
}

fn ended(failed: bool) -> State {
    if failed { State::Failed } else { State::Done }
}

fn find(events: &mut [Event], number: u64) -> Option<&mut Event> {
    // Numbers have no gaps, so the last one tells where each is.
    let behind = events.last()?.number.checked_sub(number.try_into().ok()?)? as usize;
    let at = events.len().checked_sub(behind + 1).filter(|&at| u64::from(events[at].number) == number);
    let at = at.or_else(|| events.iter().rposition(|event| u64::from(event.number) == number))?;
    events.get_mut(at)
}

impl Reader<'_> {
    fn index(&self, comm: u32) -> Option<usize> {
        (comm as usize).checked_sub(1).filter(|&index| index < self.rank.members.len())
    }

    fn member(&mut self, comm: u32) -> Option<&mut Member> {
        self.index(comm).map(|index| &mut self.rank.members[index])
    }

    fn begin(&self, slot: u8, number: u64) -> Option<(usize, Event)> {
        let (member, event) = (*self.shapes.get(usize::from(slot))?)?;
        Some((member, Event { start: self.time, end: self.time, number: number.try_into().ok()?, ..event }))
    }

    /// `None` if the record makes no sense.
    fn take(&mut self, record: Record, step: i64) -> Option<()> {
        self.time = bounded(self.time.checked_add(step)?)?;
        let time = self.time;
        match record {
            Record::Padding => return None,
            Record::Process { pid, host, clock, unix_time } => {
                (self.rank.pid, self.rank.host, self.rank.clock) = (pid, host.into(), clock.into());
                (self.rank.start, self.rank.unix_time) = (time, unix_time.try_into().ok()?);
            }
            Record::Join { comm, id, rank, size } => {
                (comm as usize == self.rank.members.len() + 1 && rank < size).then_some(())?;
                self.rank.members.push(Member { id, rank, size, ..Member::default() });
                self.running.push(Vec::new());
            }
            Record::Leave { comm } => self.member(comm)?.has_left = true,
            Record::Shape { slot, shape } => {
                let [name, dtype, op, algorithm, transport] =
                    [shape.name, shape.dtype, shape.op, shape.algorithm, shape.transport].map(String::from);
                let (device, synchronises) = (String::new(), shape.synchronises);
                let kind = self.names.number(Kind {
                    name,
                    dtype,
                    op,
                    algorithm,
                    transport,
                    device,
                    synchronises,
                })?;
                let event =
                    event(kind, shape.input_bytes.max(shape.output_bytes), shape.peer.unwrap_or(NOBODY));
                *self.shapes.get_mut(usize::from(slot))? = Some((self.index(shape.comm)?, event));
            }
            Record::Begin { slot, number } => {
                let (member, event) = self.begin(slot, number)?;
                let events = &mut self.rank.members[member].collectives;
                self.running[member].push(events.len());
                events.push(event);
            }
            Record::End { comm, waited, failed } => {
                let member = self.index(comm)?;
                let event = &mut self.rank.members[member].collectives[self.running[member].pop()?];
                (event.end, event.state) = (time.max(event.start), ended(failed));
                event.waited = bounded(waited)?.min(event.duration());
            }
            Record::Post { slot, number, tag } => {
                let (member, event) = self.begin(slot, number)?;
                self.rank.members[member].transfers.push(event);
                self.rank.members[member].tags.push(tag);
            }
            Record::Done { comm, number, source, failed } => {
                let event = find(&mut self.member(comm)?.transfers, number)?;
                (event.end, event.state) = (time.max(event.start), ended(failed));
                event.peer = source.unwrap_or(event.peer);
            }
            Record::Failure { comm, blamed, message } => {
                self.member(comm)?.failure = Some(Failure { time, blamed, message: message.into() });
            }
            Record::Traffic { comm, peer, bytes } => {
                let sent = self.member(comm)?.traffic.entry(peer).or_default();
                *sent = sent.checked_add(bytes)?;
            }
            Record::Meeting { comm, duration, .. } => {
                self.member(comm)?.meetings.push([time - bounded(duration)?, time])
            }
            Record::Device(device) => self.take_device(device)?,
            Record::Open { range, thread, name } => {
                let Rank { labels, ranges, .. } = &mut self.rank;
                // Names that repeat are near each other.
                let known = ranges.iter().rev().take(8).find(|range| labels[range.label.clone()] == *name);
                let label = known.map(|range| range.label.clone()).unwrap_or_else(|| {
                    labels.push_str(name);
                    labels.len() - name.len()..labels.len()
                });
                self.open_ranges.insert(range, ranges.len());
                ranges.push(Range { start: time, end: time, thread, label, state: State::Unfinished });
            }
            Record::Close { range } => {
                let range = &mut self.rank.ranges[self.open_ranges.remove(&range)?];
                (range.end, range.state) = (time.max(range.start), State::Done);
            }
        }
        self.rank.end = self.rank.end.max(time);
        Some(())
    }

    fn take_device(
        &mut self,
        Device { comm, number, name, device, algorithm, bytes, work }: Device,
    ) -> Option<()> {
        let (member, reached) = (self.index(comm)?, self.time);
        let member = &mut self.rank.members[member];
        // A send or receive has the number 0, for which `find` would go through every collective.
        let call = if number == 0 { None } else { find(&mut member.collectives, number) };
        let kind = call.as_ref().map_or_else(Kind::default, |call| self.names[call.kind].clone());
        let [name, device, algorithm] = [name, device, algorithm].map(String::from);
        let kind = self.names.number(Kind { name, device, algorithm, ..kind })?;
        let [start, end] = work.unwrap_or([0; 2]).map(|offset| bounded(reached.checked_add(offset)?));
        let (start, end, number) = (start?, end?.max(start?), number.try_into().ok()?);
        // The others wait for a rank's queue, which may be far behind its host.
        if let Some(call) = call {
            (call.start, call.end, call.kind, call.bytes) =
                (reached, call.end.max(end).max(reached), kind, bytes);
        }
        if work.is_some() {
            member.device_work.push(Event {
                start,
                end,
                number,
                state: State::Done,
                ..event(kind, bytes, NOBODY)
            });
        }
        self.rank.end = self.rank.end.max(end);
        Some(())
    }

    /// Gives the offset of the first record that cannot be read, if there is one.
    fn take_all(&mut self, file: &mut File) -> io::Result<Option<u64>> {
        let (mut piece, mut offset) = (Vec::new(), size_of::<Header>() as u64);
        loop {
            let is_last = file.take(PIECE_BYTES).read_to_end(&mut piece)? == 0;
            let mut rest = &piece[..];
            while rest.len() > if is_last { 0 } else { MAX_RECORD } {
                if rest[0] == 0 {
                    // A rank that is killed may leave part of one record there.
                    let beyond = rest.get(MAX_RECORD..).unwrap_or_default();
                    return Ok(beyond.iter().any(|&byte| byte != 0).then_some(offset));
                }
                match format::decode(rest)
                    .and_then(|(record, step, after)| self.take(record, step).map(|()| after))
                {
                    Some(after) => (offset, rest) = (offset + (rest.len() - after.len()) as u64, after),
                    None => return Ok(Some(offset)),
                }
            }
            if is_last {
                return Ok(None);
            }
            piece.drain(..piece.len() - rest.len());
        }
    }
}

fn header(file: &mut File) -> Result<Header, String> {
    let mut bytes = Vec::new();
    file.take(size_of::<Header>() as u64).read_to_end(&mut bytes).map_err(unreadable)?;
    match bytemuck::try_pod_read_unaligned::<Header>(&bytes) {
        _ if bytes.is_empty() => Err("is empty: it was cut off, or the disk was full".into()),
        _ if !bytes.starts_with(&MAGIC[..bytes.len().min(MAGIC.len())]) => {
            Err("is not a ccl trace file".into())
        }
        Err(_) => Err(format!("is cut off after {} bytes", bytes.len())),
        Ok(header) if header.version == VERSION => Ok(header),
        Ok(Header { version, .. }) => {
            Err(format!("has version {version} of the trace format, and this ccl reads version {VERSION}"))
        }
    }
}

fn unreadable(cause: io::Error) -> String {
    format!("cannot be read: {cause}")
}

/// The rank, and what is wrong with its file. Both texts finish a sentence that begins with the file's name.
pub fn read(path: &Path, names: &mut Names) -> Result<(Rank, Option<String>), String> {
    let mut file = File::open(path).map_err(unreadable)?;
    let Header { gave_up, length: expected, .. } = header(&mut file)?;
    let length = file.metadata().map_err(unreadable)?.len();
    let (rank, running, open_ranges) = Default::default();
    let mut reader = Reader { rank, names, time: 0, shapes: [None; SHAPES], running, open_ranges };
    let fault = match reader.take_all(&mut file) {
        Err(cause) => Some(unreadable(cause)),
        _ if length < expected => Some(format!("is cut off: it has {length} of its {expected} bytes")),
        _ if gave_up != 0 => Some(format!(
            "ends early, as the rank could not write on: {}",
            io::Error::from_raw_os_error(gave_up as i32)
        )),
        Ok(damage) => damage.map(|offset| format!("is damaged at byte {offset}")),
    };
    let mut rank = reader.rank;
    if rank.members.is_empty() {
        return Err(fault.unwrap_or_else(|| "ends before its rank had joined a job".into()));
    }
    rank.is_cut = fault.is_some();
    for Member { collectives, transfers, tags, .. } in &mut rank.members {
        // What seems unfinished in a file that was cut has probably ended.
        let is_kept = |event: &Event| !rank.is_cut || event.state != State::Unfinished;
        let mut kept = transfers.iter().map(is_kept);
        tags.retain(|_| kept.next() == Some(true));
        transfers.retain(is_kept);
        collectives.retain(is_kept);
        if !collectives.is_sorted_by_key(|event| event.number) {
            collectives.sort_unstable_by_key(|event| event.number);
        }
    }
    Ok((rank, fault))
}
