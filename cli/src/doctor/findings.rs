//! What `doctor` finds: printed as it goes, or as one JSON object at the end.

use std::fmt::Display;

use serde::Serialize;
use sidelane_core::observe::text::Printable;

use crate::reasons::{self, Cure};

#[derive(Serialize)]
pub struct Findings {
    findings: Vec<Finding>,
    pub faults: usize,
    #[serde(skip)]
    is_printing: bool,
}

#[derive(Serialize)]
struct Finding {
    grade: Grade,
    subject: &'static str,
    text: String,
    cure: Option<String>,
    cost: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Grade {
    Ok,
    /// Something that limits the lanes, but that a working host may lack.
    Note,
    Fault,
}

impl Grade {
    pub fn fault_if(is_fault: bool) -> Self {
        if is_fault { Self::Fault } else { Self::Note }
    }
}

impl Findings {
    pub fn new(is_printing: bool) -> Self {
        Self { findings: Vec::new(), faults: 0, is_printing }
    }

    fn push(&mut self, grade: Grade, subject: &'static str, text: impl Display, cure: Option<Cure>) {
        if self.is_printing {
            let print = |grade: &str, subject: &str, text: &dyn Display| {
                println!("{grade:<5} {subject:<11} {}", Printable(text))
            };
            print(["ok", "note", "FAULT"][grade as usize], subject, &text);
            if let Some(Cure { cure, cost }) = cure {
                print("", "", &format_args!("cure: {cure}"));
                print("", "", &format_args!("cost: {cost}"));
            }
        }
        self.faults += usize::from(grade == Grade::Fault);
        let (cure, cost) = cure.map(|Cure { cure, cost }| (cure.to_owned(), cost.to_owned())).unzip();
        self.findings.push(Finding { grade, subject, text: text.to_string(), cure, cost });
    }

    pub fn ok(&mut self, subject: &'static str, text: impl Display) {
        self.push(Grade::Ok, subject, text, None);
    }

    pub fn add(&mut self, grade: Grade, subject: &'static str, text: impl Display, cure: Cure) {
        self.push(grade, subject, text, Some(cure));
    }

    pub fn note(&mut self, subject: &'static str, text: impl Display, cure: Cure) {
        self.add(Grade::Note, subject, text, cure);
    }

    pub fn fault(&mut self, subject: &'static str, text: impl Display, cure: Cure) {
        self.add(Grade::Fault, subject, text, cure);
    }

    pub fn fault_by_reason(&mut self, subject: &'static str, text: impl Display, reason: &str) {
        let advice = reasons::advice(reason);
        self.fault(subject, format_args!("{text} ({reason}). {}", advice.cause), advice.cure);
    }
}
