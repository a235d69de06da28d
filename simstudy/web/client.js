// The behaviour that Shiny lacks: messages beside fields, printing, and a lost connection.

Shiny.addCustomMessageHandler("messages", (messages) => {
  for (const [inputId, { text, isError }] of Object.entries(messages)) {
    const message = document.getElementById(`${inputId}_message`);
    if (message === null) continue; // another fit has replaced the form
    document.getElementById(inputId).ariaInvalid = isError;
    // A screen reader announces every assignment.
    if (message.textContent !== text) message.textContent = text;
  }
});

const narrowScreen = matchMedia("screen and (width <= 680px)");
const sendScreenWidth = () => Shiny.setInputValue("is_narrow", narrowScreen.matches);
$(document).on("shiny:connected", sendScreenWidth);
$(window).on("resize", sendScreenWidth);

$(document).on("shiny:value", (event) => {
  if (!event.name.endsWith("_result")) return;
  setTimeout(() => {
    const tiles = [...event.target.querySelectorAll(".tile")];
    document.getElementById("status").textContent = tiles.map((tile) => tile.innerText).join(". ");
  });
});

$(document).on("shiny:disconnected", () => {
  $(".result").empty();
  document.getElementById("disconnected").hidden = false;
});

$(document).on("click", "button.print", () => print());

$(document).on("click", "a.field-link", (event) => {
  event.preventDefault();
  document.querySelector(event.currentTarget.hash).focus();
});
