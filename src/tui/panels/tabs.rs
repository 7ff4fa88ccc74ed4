//! The row that names the pages. A digit or a click opens one.

use crate::tui::{
    draw::{Canvas, Theme, width_of},
    keys::Action,
    state::{Drawn, Page, Source, TABS, View},
};

pub fn draw(canvas: &mut Canvas, view: &View, drawn: &mut Drawn) {
    let shown = match view.state.page {
        Page::Inside => Page::Steps,
        Page::Compare => Page::Details,
        page => page,
    };
    let applies = |page| match page {
        Page::Ranks => view.process().is_some_and(|(id, listed)| {
            let tree = view.tree();
            shown == page || !if listed.process.rank.is_some() { tree.ranks(id) } else { tree.launched(id) }.is_empty()
        }),
        Page::Output => view.state.source == Source::Run,
        _ => true,
    };
    let tabs: Vec<_> = (0..).zip(TABS).filter(|&(_, (page, _))| applies(page)).collect();
    let is_roomy = tabs.iter().map(|(_, (_, name))| width_of(name) + 4).sum::<i32>() <= canvas.width();
    let mut x = 0;
    for (index, (page, name)) in tabs {
        let after = canvas.text(x + 1, 0, &(index + 1).to_string(), canvas.theme.accent());
        let end = canvas.text(after + 1, 0, name, if page == shown { Theme::STRONG } else { Theme::FAINT });
        let width = end + i32::from(is_roomy) - x;
        if page == shown {
            canvas.highlight(x, 0, width);
        }
        drawn.buttons.push((canvas.part(x, 0, width, 1).area, Action::Tab(index)));
        x += width;
    }
}
