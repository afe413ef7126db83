//! Puts the output of many ranks on one stream, so that no line mixes two of them.

use std::io::{self, ErrorKind, Write};

pub struct Console<W = Box<dyn Write + Send>> {
    /// `None` once a write has failed.
    out: Option<W>,
    /// The digits of a label, if lines have one.
    label_width: Option<usize>,
    /// The rank whose line has not ended, and the last byte of that line.
    open_line: Option<(usize, u8)>,
}

impl Console {
    pub fn new(out: impl Write + Send + 'static, label_width: Option<usize>) -> Self {
        Self { out: Some(Box::new(out)), label_width, open_line: None }
    }
}

impl<W: Write> Console<W> {
    pub fn is_closed(&self) -> bool {
        self.out.is_none()
    }

    /// A carriage return starts a line anew, as in a progress bar, so a label follows it too.
    pub fn write(&mut self, rank: usize, bytes: &[u8]) {
        let label = self.label_width.map_or(String::new(), |width| format!("[{rank:>width$}] "));
        let mut text = Vec::with_capacity(bytes.len());
        for piece in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            let needs_label = match self.open_line {
                Some((owner, last)) if owner == rank => last == b'\r' && piece != b"\n",
                Some(_) => {
                    text.push(b'\n');
                    true
                }
                None => true,
            };
            if needs_label {
                text.extend(label.bytes());
            }
            text.extend(piece);
            self.open_line = piece.last().filter(|&&last| last != b'\n').map(|&last| (rank, last));
        }
        self.emit(&text);
    }

    pub fn end_line_of(&mut self, rank: usize) {
        if self.open_line.take_if(|(owner, _)| *owner == rank).is_some() {
            self.emit(b"\n");
        }
    }

    /// Writes a whole line that is no rank's.
    pub fn say(&mut self, line: &str) {
        let line_break = if self.open_line.take().is_some() { "\n" } else { "" };
        self.emit(format!("{line_break}{line}").as_bytes());
    }

    fn emit(&mut self, bytes: &[u8]) {
        let Some(out) = self.out.as_mut().filter(|_| !bytes.is_empty()) else { return };
        if let Err(cause) = out.write_all(bytes).and_then(|()| out.flush()) {
            self.out = None;
            if cause.kind() != ErrorKind::BrokenPipe {
                let _ = writeln!(io::stderr(), "ccl run: cannot pass the ranks' output on: {cause}");
            }
        }
    }
}

#[test]
fn every_line_has_one_rank_and_its_label() {
    let mut console = Console { out: Some(Vec::new()), label_width: Some(2), open_line: None };
    for (rank, text) in [(0, "a\nb"), (0, "c\r"), (0, "\n10%\r20%"), (11, "\nname? ")] {
        console.write(rank, text.as_bytes());
    }
    console.end_line_of(0);
    console.say("over\n");
    let expected = "[ 0] a\n[ 0] bc\r\n[ 0] 10%\r[ 0] 20%\n[11] \n[11] name? \nover\n";
    assert_eq!(String::from_utf8(console.out.unwrap()).unwrap(), expected);
}
