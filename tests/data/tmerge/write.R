# Writes the synthetic tables in this directory: Rscript write.R
library(survival)
set.seed(1)
count <- 12
patients <- data.frame(id = seq_len(count), entry = round(runif(count, 0, 1), 2))
patients$time <- patients$entry + round(runif(count, 2, 8), 2)
patients$event <- rbinom(count, 1, 0.5)
patients$age <- round(runif(count, 10, 40), 1)
patients$sex <- sample(c("f", "m"), count, replace = TRUE)
starts <- data.frame(id = patients$id, time = patients$entry + round(runif(count, 0.1, 7), 2))
doses <- data.frame(id = rep(patients$id, each = 3), time = rep(patients$entry, each = 3) + c(0, 1.5, 4))
doses$dose <- round(runif(nrow(doses), 10, 20), 1)

intervals <- tmerge(patients[c("id", "age", "sex")], patients, id = id, tstart = entry, tstop = time,
                    death = event(time, event))
intervals <- tmerge(intervals, starts, id = id, modulator = tdc(time))
intervals <- tmerge(intervals, doses, id = id, dose = tdc(time, dose))
changes <- merge(merge(data.frame(id = patients$id, time = patients$entry, modulator = 0),
                       cbind(starts, modulator = 1), all = TRUE), doses, all = TRUE)

write.csv(patients, "patients.csv", row.names = FALSE)
write.csv(changes, "changes.csv", row.names = FALSE)
write.csv(intervals, "intervals.csv", row.names = FALSE)
