//! A bar for each table under way. indicatif draws them only when standard error is a terminal.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use dice_pipeline::Event;
use dice_proto::TableProgress;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::output::printable;

#[derive(Default)]
pub struct Progress {
    display: MultiProgress,
    bars: Mutex<HashMap<String, ProgressBar>>,
}

impl Progress {
    pub fn show(&self, table: &str, event: Event) {
        if self.display.is_hidden() {
            return;
        }
        let mut bars = self.bars.lock().unwrap();
        let bar = bars.entry(table.to_owned()).or_insert_with(|| {
            let bar =
                self.display.add(ProgressBar::no_length().with_prefix(printable(table)).with_style(style("{msg}")));
            bar.enable_steady_tick(Duration::from_millis(120));
            bar
        });
        match event {
            Event::Reading { estimated_rows } => {
                bar.reset();
                bar.set_length(estimated_rows.unwrap_or_default());
                let measure = if estimated_rows > Some(0) { "{bar:24.cyan/blue} " } else { "" };
                bar.set_style(style(&format!("{measure}{{human_pos}} rows read")));
            }
            Event::RowsRead(rows) => bar.inc(rows),
            Event::Committing => bar.set_style(style("{human_pos} rows read, committing")),
            Event::Delivering => bar.set_style(style("delivering")),
            Event::Done(_) => bars.remove(table).into_iter().for_each(|bar| self.remove(&bar)),
        }
    }

    /// Shows what a server says is under way.
    pub fn mirror(&self, tables: &[TableProgress]) {
        let mut bars = self.bars.lock().unwrap();
        bars.extract_if(|name, _| tables.iter().all(|table| table.name != *name))
            .for_each(|(_, bar)| self.remove(&bar));
        drop(bars);
        for TableProgress { name, step, rows_read, estimated_rows } in tables {
            let shown = self.bars.lock().unwrap().get(name).map(ProgressBar::position);
            if shown.is_none_or(|shown| shown > *rows_read) {
                self.show(name, Event::Reading { estimated_rows: *estimated_rows });
            }
            self.show(name, Event::RowsRead(rows_read - shown.filter(|shown| shown <= rows_read).unwrap_or(0)));
            match step.as_str() {
                "committing" => self.show(name, Event::Committing),
                "delivering" => self.show(name, Event::Delivering),
                _ => {}
            }
        }
    }

    pub fn note(&self, line: &str) {
        self.display.suspend(|| eprintln!("{}", printable(line)));
    }

    fn remove(&self, bar: &ProgressBar) {
        bar.finish_and_clear();
        self.display.remove(bar);
    }

    pub fn clear(&self) {
        let _ = self.display.clear();
    }
}

fn style(detail: &str) -> ProgressStyle {
    ProgressStyle::with_template(&format!("{{spinner}} {{prefix:24!}} {{elapsed:>4}}  {detail}"))
        .expect("the template is valid")
}
