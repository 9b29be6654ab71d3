//! A bar for each table under way. indicatif draws them only when standard error is a terminal.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use dice_pipeline::Event;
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
            Event::Done(_) => {
                bar.finish_and_clear();
                self.display.remove(bar);
                bars.remove(table);
            }
        }
    }

    pub fn clear(&self) {
        let _ = self.display.clear();
    }
}

fn style(detail: &str) -> ProgressStyle {
    ProgressStyle::with_template(&format!("{{spinner}} {{prefix:24!}} {{elapsed:>4}}  {detail}"))
        .expect("the template is valid")
}
