//! What the charts of the screen, the text report and the web page have in common.

use super::units::Time;

/// The characters that fill the layers of a chart where only ASCII will do, in `Band` order.
pub const ASCII_TEXTURES: [char; 6] = ['=', '%', '#', '+', ':', '.'];

/// The distance between the ticks of a time axis: the smallest round length of time that is at least `least`.
pub fn time_step(least: Time) -> Time {
    let millis = [1, 2, 5, 10, 20, 50, 100, 200, 500].map(Time::millis);
    let seconds = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1_800].map(Time::seconds);
    let hours = [1, 2, 3, 6, 12, 24].map(|hours| Time::seconds(hours * 3_600));
    let day = hours[5].0;
    let days = Time(least.0.div_ceil(day).saturating_mul(day));
    millis.into_iter().chain(seconds).chain(hours).find(|&step| step >= least).unwrap_or(days)
}
