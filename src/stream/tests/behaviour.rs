//! The main behaviours, each under many schedules. The world checks every byte and every error on the way.

use std::time::Duration;

use libc::SHUT_WR;

use super::cable::Medium;
use super::device::Card;
use super::host::Heir;
use super::plan::{Cue, Fault, Plan};
use super::program::{Op, RECEIVE_ALL};
use super::schedules::for_each_seed;
use super::world::World;
use crate::stream::Start;
use crate::sys::clock::Instant;
use crate::wire::{Reason, Record};

const BOTH: &[Medium] = &[Medium::Shm, Medium::Rdma];
const STARTS: [Start; 3] = [Start::Lazy, Start::Eager, Start::Required];
const SECOND: Duration = Duration::from_secs(1);

/// Runs eager ends, as `arrange` sets them up, and lets `check` see the outcome.
fn simulate(kinds: &[Medium], arrange: impl Fn(&mut Plan), check: impl Fn(&World)) {
    for_each_seed(100, |mut random| {
        let kind = random.pick(kinds);
        let mut plan = Plan::blank(&mut random, kind);
        arrange(&mut plan);
        check(&World::run(&plan, random));
    });
}

/// Requests and answers, with a pause before each.
fn chat(plan: &mut Plan, rounds: usize, pause: Duration) {
    for _ in 0..rounds {
        plan.push(0, Op::Sleep(pause));
        plan.say(0, 200);
        plan.say(1, 30);
    }
}

fn expect_lane(plan: &mut Plan) {
    plan.push(0, Op::ExpectLane);
    plan.say(0, 1);
}

fn end_in_order(plan: &mut Plan) {
    for side in 0..2 {
        plan.push(side, Op::Shutdown(SHUT_WR));
        plan.push(side, RECEIVE_ALL);
    }
}

fn ended_cleanly(world: &World) {
    assert!(world.ledger.accounts.iter().all(|account| account.saw_end && !account.saw_reset));
}

#[test]
fn every_pairing_of_starts_reaches_the_lane() {
    for (client, server) in STARTS.into_iter().flat_map(|client| STARTS.map(|server| (client, server))) {
        let arrange = |plan: &mut Plan| {
            plan.set_starts([client, server]);
            chat(plan, 4, SECOND / 10);
            expect_lane(plan);
            end_in_order(plan);
        };
        simulate(BOTH, arrange, ended_cleanly);
    }
}

#[test]
fn eager_ends_put_no_payload_on_tcp() {
    let arrange = |plan: &mut Plan| {
        chat(plan, 3, Duration::ZERO);
        end_in_order(plan);
    };
    simulate(BOTH, arrange, |world| {
        for host in &world.hosts {
            assert!(host.socket.end().written <= 2 * Record::LEN as u64, "more than a seal and a last marker");
            assert_eq!((host.stream.accounts.sent.tcp, host.stream.accounts.reason()), (0, None));
        }
    });
}

#[test]
fn a_plain_peer_gets_only_the_programs_bytes() {
    let arrange = |plan: &mut Plan| {
        plan.ends[1].is_plain = true;
        chat(plan, 8, 2 * SECOND);
        end_in_order(plan);
    };
    simulate(BOTH, arrange, |world| {
        ended_cleanly(world);
        assert_eq!(world.hosts[0].socket.end().written, world.ledger.accounts[0].sent as u64);
        assert_eq!(world.hosts[0].stream.accounts.reason(), Some(Reason::NoAnswer));
    });
}

#[test]
fn a_required_lane_that_never_comes_resets_the_connection() {
    let arrange = |plan: &mut Plan| {
        plan.set_starts([Start::Required, Start::Lazy]);
        plan.ends[1].is_plain = true;
        chat(plan, 1, Duration::ZERO);
    };
    simulate(BOTH, arrange, |world| {
        assert!(world.ledger.accounts.iter().all(|account| account.saw_reset && account.received == 0));
    });
}

#[test]
fn a_lane_through_an_impostor_is_refused() {
    let arrange = |plan: &mut Plan| {
        plan.faults.push((Cue::At(Duration::ZERO), 0, Fault::Relay));
        chat(plan, 3, Duration::ZERO);
        end_in_order(plan);
    };
    simulate(BOTH, arrange, |world| {
        ended_cleanly(world);
        assert!(world.hosts.iter().all(|host| host.stream.accounts.best_lane().is_none()));
        assert!(world.hosts.iter().any(|host| host.stream.accounts.reason() == Some(Reason::Unproven)));
    });
}

#[test]
fn a_stream_survives_a_dead_link_and_returns_once_it_heals() {
    let arrange = |plan: &mut Plan| {
        plan.faults.push((Cue::Live, 0, Fault::Cut(3 * SECOND)));
        chat(plan, 12, SECOND);
        expect_lane(plan);
        end_in_order(plan);
    };
    simulate(&[Medium::Rdma], arrange, |world| {
        ended_cleanly(world);
        assert!(world.hosts.iter().all(|host| host.stream.accounts.switches >= 2));
    });
}

#[test]
fn a_stream_that_keeps_sending_spends_no_request_on_checking_its_link() {
    let arrange = |plan: &mut Plan| {
        plan.cards.iter_mut().filter(|card| card.fabric().is_iwarp()).for_each(Card::make_soft_roce);
        for _ in 0..50 {
            plan.push(0, Op::Sleep(SECOND / 10));
            plan.say(0, 1);
            plan.say(1, 1);
        }
        expect_lane(plan);
        end_in_order(plan);
    };
    // The close may need one.
    simulate(&[Medium::Rdma], arrange, |world| assert!(world.empty_requests <= 1, "{}", world.empty_requests));
}

#[test]
fn a_stream_that_keeps_sending_one_way_finds_its_link_dead() {
    let arrange = |plan: &mut Plan| {
        plan.faults.push((Cue::Live, 0, Fault::Cut(60 * SECOND)));
        // iWARP's time-out is longer.
        for _ in 0..if plan.cards[0].fabric().is_iwarp() { 50 } else { 30 } {
            plan.push(0, Op::Sleep(SECOND / 10));
            plan.say(0, 1);
        }
        end_in_order(plan);
    };
    simulate(&[Medium::Rdma], arrange, |world| {
        assert_eq!(world.hosts[0].stream.accounts.best_lane().map(|kind| kind.name), Some("rdma"));
        assert!(world.hosts[0].stream.accounts.sent.tcp >= 15);
    });
}

#[test]
fn a_request_that_the_device_carries_out_twice_counts_once() {
    let arrange = |plan: &mut Plan| {
        plan.cards.iter_mut().for_each(Card::make_soft_roce);
        plan.faults.push((Cue::Live, 0, Fault::Repeat));
        plan.faults.extend((0..40).map(|turn| (Cue::Steps(7), turn % 2, Fault::Repeat)));
        chat(plan, 12, Duration::ZERO);
        expect_lane(plan);
        end_in_order(plan);
    };
    simulate(&[Medium::Rdma], arrange, ended_cleanly);
}

#[test]
fn a_hand_back_by_both_ends_at_once_is_followed_by_a_new_lane() {
    let arrange = |plan: &mut Plan| {
        let hand_back = Fault::HandBack(Reason::Quiesced);
        plan.faults.extend([(Cue::Live, 0, hand_back), (Cue::Steps(0), 1, hand_back)]);
        chat(plan, 5, SECOND);
        expect_lane(plan);
        end_in_order(plan);
    };
    simulate(BOTH, arrange, ended_cleanly);
}

#[test]
fn the_next_holder_earns_a_lane_of_its_own() {
    let arrange = |plan: &mut Plan| {
        plan.faults.push((Cue::Live, 1, Fault::Release(Heir::Holder, Reason::Forked)));
        chat(plan, 5, SECOND);
        expect_lane(plan);
        end_in_order(plan);
    };
    simulate(BOTH, arrange, ended_cleanly);
}

#[test]
fn both_ends_can_escape_with_bytes_unread() {
    let arrange = |plan: &mut Plan| {
        let escape = Fault::Release(Heir::Stranger, Reason::Exec);
        plan.faults.extend([(Cue::Live, 0, escape), (Cue::Steps(0), 1, escape)]);
        for side in 0..2 {
            plan.ends[side].threads[0].extend([Op::Send(16), Op::Sleep(SECOND), Op::Receive(16)]);
        }
        end_in_order(plan);
    };
    simulate(BOTH, arrange, |world| {
        ended_cleanly(world);
        assert!(world.hosts.iter().all(|host| host.stream.accounts.received.tcp == 16));
    });
}

#[test]
fn a_late_reader_writes_no_seal_to_a_peer_that_has_escaped() {
    let arrange = |plan: &mut Plan| {
        plan.set_starts([Start::Eager, Start::Lazy]);
        plan.ends[0].policy.first_wait = 50 * SECOND;
        plan.ends[1].policy.switch_calls = 1;
        plan.ends[1].policy.switch_age = SECOND;
        let escape = Fault::Release(Heir::Stranger, Reason::Exec);
        plan.faults.extend([(Cue::At(SECOND / 100), 0, Fault::Cut(60 * SECOND)), (Cue::Steps(0), 1, escape)]);
        plan.ends[0].threads[0].extend([Op::Send(1), Op::Sleep(10 * SECOND), Op::Receive(10)]);
        plan.ends[1].threads[0].extend([Op::Send(10), Op::Receive(1)]);
        end_in_order(plan);
    };
    simulate(&[Medium::Rdma], arrange, ended_cleanly);
}

#[test]
fn an_offer_counts_once_though_the_socket_changes_hands_under_it() {
    let arrange = |plan: &mut Plan| {
        let pass_on = Fault::Release(Heir::Holder, Reason::Forked);
        for steps in [4, 8, 12] {
            plan.faults.extend([(Cue::Offer, 0, Fault::DelayLane(Duration::ZERO)), (Cue::Steps(steps), 0, pass_on)]);
        }
        chat(plan, 12, SECOND);
        end_in_order(plan);
    };
    simulate(&[Medium::Rdma], arrange, ended_cleanly);
}

#[test]
fn programs_that_lean_on_tcps_buffers_do_not_deadlock() {
    let arrange = |plan: &mut Plan| {
        for end in &mut plan.ends {
            end.receive_buffer = 2000;
            end.threads[0].extend([Op::Send(1500), Op::Receive(1500)]);
        }
        end_in_order(plan);
    };
    simulate(BOTH, arrange, ended_cleanly);
}

#[test]
fn a_close_on_the_lane_needs_nothing_from_a_stopped_peer() {
    let arrange = |plan: &mut Plan| {
        plan.faults.push((Cue::Live, 1, Fault::Stop(60 * SECOND)));
        plan.ends[0].threads[0].extend([Op::Send(10), Op::Sleep(SECOND), Op::Send(10)]);
        plan.push(1, RECEIVE_ALL);
    };
    simulate(BOTH, arrange, |world| {
        assert!(world.hosts[0].exited_at < world.hosts[1].stopped_until);
        assert!(world.ledger.accounts[1].saw_end && world.ledger.accounts[1].received == 20);
    });
}

#[test]
fn a_close_loses_nothing_while_its_peer_is_stopped_between_notice_and_marker() {
    for (before, after) in [(0, 0), (10, 0), (0, 10), (20, 20)] {
        let arrange = |plan: &mut Plan| {
            plan.faults.push((Cue::At(2 * SECOND), 1, Fault::DelayLane(SECOND / 1000)));
            plan.faults.push((Cue::Steps(0), 1, Fault::HandBack(Reason::Idle)));
            plan.faults.push((Cue::Notice, 1, Fault::Stop(60 * SECOND)));
            chat(plan, 1, Duration::ZERO);
            let send = |count| (count != 0).then_some(Op::Send(count));
            let ops = [Some(Op::Sleep(SECOND)), send(before), Some(Op::Sleep(2 * SECOND)), send(after)];
            plan.ends[0].threads[0].extend(ops.into_iter().flatten());
            plan.ends[1].threads[0].extend([Op::Sleep(5 * SECOND), RECEIVE_ALL]);
        };
        simulate(&[Medium::Rdma], arrange, |world| {
            assert!(world.hosts[1].stopped_until > Instant::default() + 60 * SECOND);
            let reader = world.ledger.accounts[1];
            assert!(reader.saw_end && !reader.saw_reset && reader.received == 200 + before + after, "{reader:?}");
        });
    }
}

#[test]
fn a_close_with_bytes_unread_resets_the_peer() {
    let arrange = |plan: &mut Plan| {
        plan.ends[0].threads[0].extend([Op::Send(10), RECEIVE_ALL]);
        plan.ends[1].threads[0].extend([Op::Receive(5), Op::Sleep(SECOND)]);
    };
    simulate(BOTH, arrange, |world| assert!(world.ledger.accounts[0].saw_reset));
}

#[test]
fn a_send_after_the_peers_close_is_never_told_of_a_reset() {
    let arrange = |plan: &mut Plan| {
        chat(plan, 1, SECOND);
        expect_lane(plan);
        for op in [RECEIVE_ALL, Op::Send(1), Op::Sleep(SECOND), Op::Send(1)] {
            plan.push(0, op);
        }
    };
    simulate(BOTH, arrange, |world| assert!(world.ledger.accounts.iter().all(|account| !account.saw_reset)));
}

#[test]
fn the_first_send_after_the_peers_close_makes_the_next_fail() {
    for_each_seed(1000, |mut random| {
        let kind = random.pick(BOTH);
        let mut plan = Plan::blank(&mut random, kind);
        chat(&mut plan, 1, SECOND);
        expect_lane(&mut plan);
        plan.ends[0].threads[0].extend([RECEIVE_ALL, Op::Send(1), Op::Sleep(10 * SECOND), Op::Send(1)]);
        let world = World::run(&plan, random);
        assert_eq!(world.hosts[0].stream.accounts.sent.total(), world.hosts[1].stream.accounts.received.total() + 1);
    });
}

#[test]
fn room_that_poll_has_shown_outlasts_the_peers_close() {
    for_each_seed(1000, |mut random| {
        let mut plan = Plan::blank(&mut random, Medium::Rdma);
        // The bytes that cross the close go to the kernel, and more than fill its buffer.
        for end in &mut plan.ends {
            (end.send_buffer, end.policy.ring_size) = (32, 512);
        }
        chat(&mut plan, 1, SECOND);
        expect_lane(&mut plan);
        plan.ends[0].threads[0].extend([Op::Send(40), Op::Send(100)].repeat(5));
        World::run(&plan, random);
    });
}

#[test]
fn a_killed_peer_whose_bytes_have_arrived_is_a_clean_end() {
    for kind in [Medium::Shm, Medium::Rdma] {
        let arrange = |plan: &mut Plan| {
            plan.faults.push((Cue::At(2 * SECOND), 0, Fault::Kill));
            plan.ends[0].threads[0].extend([Op::Send(10), Op::Sleep(SECOND), Op::ExpectLane, Op::Sleep(9 * SECOND)]);
            plan.push(1, RECEIVE_ALL);
        };
        simulate(&[kind], arrange, |world| {
            assert!(world.ledger.accounts[1].saw_end && !world.ledger.accounts[1].saw_reset)
        });
    }
}

#[test]
fn large_writes_go_by_zero_copy() {
    let arrange = |plan: &mut Plan| {
        for _ in 0..30 {
            // An offer that comes to nothing earns a pause.
            plan.push(0, Op::Sleep(SECOND / 10));
            plan.say(0, 1000);
        }
        end_in_order(plan);
    };
    simulate(&[Medium::Rdma], arrange, |world| assert_ne!(world.hosts[1].stream.accounts.received.zcopy, 0));
}

#[test]
fn a_socket_stays_readable_while_an_offer_comes_to_nothing() {
    let arrange = |plan: &mut Plan| {
        for _ in 0..5 {
            plan.push(0, Op::Sleep(SECOND / 10));
            plan.push(0, Op::Send(1000));
            plan.ends[1].threads[0].extend([Op::AwaitBytes, Op::Sleep(Duration::from_micros(50))].repeat(100));
            plan.push(1, Op::Receive(1000));
            plan.say(1, 1);
        }
        end_in_order(plan);
    };
    simulate(&[Medium::Rdma], arrange, ended_cleanly);
}

#[test]
fn two_full_rings_are_no_deadlock_while_one_end_reads() {
    let arrange = |plan: &mut Plan| {
        for end in &mut plan.ends {
            end.policy.ring_size = 512;
            end.threads = vec![vec![Op::Send(600)], Vec::new()];
        }
        plan.ends[0].threads[1].extend([Op::Sleep(SECOND / 10), Op::Receive(1)].repeat(7));
        plan.ends[0].threads[1].extend([Op::ExpectLane, Op::Receive(593), Op::Sleep(SECOND)]);
        plan.ends[1].threads[1].extend([Op::Sleep(SECOND * 3 / 4), Op::Receive(600), Op::Sleep(SECOND)]);
    };
    simulate(&[Medium::Shm], arrange, |world| {
        assert!(world.hosts.iter().all(|host| host.stream.accounts.sent.tcp == 0))
    });
}

#[test]
fn leaving_a_lane_needs_nothing_from_a_stopped_peer() {
    for heir in [Heir::Stranger, Heir::Holder, Heir::Nobody, Heir::Pinned] {
        let arrange = |plan: &mut Plan| {
            plan.ends[0].send_buffer = 2000;
            plan.faults.push((Cue::At(SECOND / 2), 1, Fault::Stop(60 * SECOND)));
            plan.faults.push((Cue::At(2 * SECOND), 0, Fault::Release(heir, Reason::Exec)));
            chat(plan, 1, Duration::ZERO);
            let ops = [Op::Sleep(SECOND), Op::ExpectLane, Op::Send(10), Op::Sleep(2 * SECOND), Op::Send(10)];
            plan.ends[0].threads[0].extend(ops);
            plan.push(1, RECEIVE_ALL);
        };
        simulate(BOTH, arrange, |world| {
            assert!(world.hosts[0].releases == 1 && world.hosts[0].exited_at < Instant::default() + 4 * SECOND);
            assert!(world.ledger.accounts[1].saw_end && world.ledger.accounts[1].received == 220);
        });
    }
}

#[test]
fn a_stopped_reader_gets_all_from_a_writer_that_has_handed_back_closed_and_died() {
    let arrange = |plan: &mut Plan| {
        plan.ends[0].send_buffer = 4000;
        plan.faults.push((Cue::At(SECOND / 2), 1, Fault::Stop(10 * SECOND)));
        plan.faults.push((Cue::At(5 * SECOND), 0, Fault::Kill));
        chat(plan, 1, Duration::ZERO);
        plan.ends[0].threads[0].extend([Op::Sleep(SECOND), Op::ExpectLane, Op::Send(2500)]);
        plan.ends[1].threads[0].extend([Op::Sleep(12 * SECOND), RECEIVE_ALL]);
    };
    simulate(BOTH, arrange, |world| {
        let reader = world.ledger.accounts[1];
        assert!(reader.saw_end && !reader.saw_reset && reader.received == 2700, "{reader:?}");
    });
}

#[test]
fn a_peer_that_dies_before_it_can_resend_leaves_a_whole_stream() {
    for unread in [1, 20] {
        let arrange = |plan: &mut Plan| {
            plan.faults.push((Cue::At(SECOND / 2), 1, Fault::Stop(60 * SECOND)));
            plan.faults.push((Cue::At(SECOND), 0, Fault::HandBack(Reason::Idle)));
            plan.faults.push((Cue::At(2 * SECOND), 1, Fault::Kill));
            chat(plan, 1, Duration::ZERO);
            plan.ends[1].threads[0].extend([Op::Send(unread), Op::Sleep(SECOND)]);
            plan.ends[0].threads[0].extend([Op::Sleep(3 * SECOND), RECEIVE_ALL]);
        };
        simulate(&[Medium::Shm], arrange, |world| {
            let reader = world.ledger.accounts[0];
            assert!(reader.saw_end && !reader.saw_reset && reader.received == 30 + unread, "{reader:?}");
        });
    }
}

#[test]
fn an_unread_greeting_never_holds_a_small_message_for_long() {
    let arrange = |plan: &mut Plan| {
        plan.set_starts([Start::Lazy; 2]);
        for end in &mut plan.ends {
            end.policy.ring_size = 512;
        }
        plan.push(1, Op::Send(10));
        for _ in 0..300 {
            plan.push(0, Op::Sleep(SECOND / 100));
            plan.say(0, 1);
        }
        plan.push(0, Op::Receive(10));
    };
    simulate(BOTH, arrange, |world| assert!(world.longest_hold < SECOND / 30, "{:?}", world.longest_hold));
}

#[test]
fn a_sender_that_leans_on_tcps_buffers_soon_gets_them() {
    for pause in [3 * SECOND, SECOND / 200] {
        let arrange = |plan: &mut Plan| {
            for end in &mut plan.ends {
                end.policy.timeouts.stall = SECOND / 50;
                end.policy.timeouts_on_host = end.policy.timeouts;
                end.send_buffer = 4000;
            }
            chat(plan, 1, Duration::ZERO);
            plan.ends[0].threads[0].extend([Op::Sleep(SECOND), Op::ExpectLane, Op::Send(1500)]);
            plan.push(1, Op::Sleep(SECOND));
            plan.ends[1].threads[0].extend([Op::Sleep(pause), Op::Receive(1)].repeat(20));
            plan.push(1, RECEIVE_ALL);
        };
        simulate(BOTH, arrange, |world| {
            assert!(world.hosts[0].exited_at < Instant::default() + SECOND + SECOND / 20);
            assert!(world.ledger.accounts[1].saw_end && world.ledger.accounts[1].received == 1700);
        });
    }
}

#[test]
fn bytes_count_for_tcp_only_if_it_has_had_them_though_the_peer_is_gone() {
    let arrange = |plan: &mut Plan| {
        plan.faults.push((Cue::At(2 * SECOND), 1, Fault::Kill));
        chat(plan, 1, Duration::ZERO);
        plan.ends[0].threads[0].extend([Op::Sleep(SECOND), Op::ExpectLane, Op::Send(10), RECEIVE_ALL]);
        plan.ends[1].threads[0].extend([Op::Receive(10), Op::Sleep(5 * SECOND)]);
    };
    simulate(BOTH, arrange, |world| {
        let after_seal = world.hosts[0].socket.end().written - Record::LEN as u64;
        assert!(world.hosts[0].stream.accounts.sent.tcp <= after_seal);
    });
}
